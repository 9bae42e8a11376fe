package target

import (
	"slices"
	"strings"

	"github.com/goiser/goiser/internal/iscsi"
)

// authStep is what the security stage expects next.
type authStep byte

const (
	wantMethod authStep = iota
	wantAlgorithm
	wantResponse
	authenticated
)

// authentication is the target's side of the security stage.
type authentication struct {
	grants    []*grant // The grants under which the peer may log in.
	next      authStep
	challenge *iscsi.Challenge
	proved    Credentials
}

func (a *authentication) passed() bool {
	return a.next == authenticated || a.next == wantMethod && a.optional()
}

// optional reports whether the peer may log in without CHAP.
func (a *authentication) optional() bool {
	return slices.ContainsFunc(a.grants, func(g *grant) bool { return !g.needsCHAP() })
}

func (a *authentication) underWay() bool { return a.next == wantAlgorithm || a.next == wantResponse }

// step takes a request's security keys, and answers them.
func (a *authentication) step(text, reply *iscsi.Text) (err error) {
	switch a.next {
	case wantMethod:
		err = a.chooseMethod(text, reply)
	case wantAlgorithm:
		err = a.sendChallenge(text, reply)
	case wantResponse:
		err = a.verify(text, reply)
	case authenticated:
	}
	isSecurityKey := func(p iscsi.Pair) bool { return p.Key == iscsi.KeyAuthMethod || strings.HasPrefix(p.Key, "CHAP_") }
	if err == nil && slices.ContainsFunc(*text, isSecurityKey) {
		return refuse(iscsi.LoginAuthFailed, "a security key came out of turn")
	}
	return err
}

func (a *authentication) chooseMethod(text, reply *iscsi.Text) error {
	offered, found := text.Take(iscsi.KeyAuthMethod)
	if !found {
		return nil
	}
	method, next := iscsi.ValueNone, authenticated
	if !a.optional() || slices.ContainsFunc(a.grants, (*grant).needsCHAP) && iscsi.ListHas(offered, iscsi.ValueCHAP) {
		method, next = iscsi.ValueCHAP, wantAlgorithm
	}
	if !iscsi.ListHas(offered, method) {
		return refuse(iscsi.LoginAuthFailed, "the method here is %s, and the initiator offers %.60q", method, offered)
	}
	a.next = next
	reply.Add(iscsi.KeyAuthMethod, method)
	return nil
}

func (a *authentication) sendChallenge(text, reply *iscsi.Text) error {
	offered, _ := text.Take(iscsi.KeyCHAPAlgorithm)
	for number := range strings.SplitSeq(offered, ",") {
		if algorithm := iscsi.Algorithm(number); algorithm.Known() {
			reply.Add(iscsi.KeyCHAPAlgorithm, number)
			a.challenge, a.next = iscsi.NewChallenge(algorithm, reply), wantResponse
			return nil
		}
	}
	return refuse(iscsi.LoginAuthFailed, "none of the CHAP algorithms %.60q is MD5, SHA-1, SHA-256 or SHA3-256", offered)
}

func (a *authentication) verify(text, reply *iscsi.Text) error {
	name, _ := text.Take(iscsi.KeyCHAPName)
	response, _ := text.Take(iscsi.KeyCHAPResponse)
	var granted *grant
	for _, g := range a.grants { // Every grant is checked, so that the time taken does not reveal which users exist.
		if g.needsCHAP() && a.challenge.Verify(g.CHAP, name, response) && granted == nil {
			granted = g
		}
	}
	if granted == nil {
		return refuse(iscsi.LoginAuthFailed, "wrong CHAP user name or secret")
	}
	theirs, err := iscsi.TakeChallenge(a.challenge.Algorithm(), text)
	switch {
	case err != nil:
		return refuse(iscsi.LoginAuthFailed, "%v", err)
	case theirs == nil:
	case granted.MutualCHAP.User == "":
		return refuse(iscsi.LoginAuthFailed, "the initiator asks for mutual CHAP, and the target has no credentials of its own")
	case theirs.Reflects(a.challenge):
		return refuse(iscsi.LoginAuthFailed, "the initiator sent our own challenge back")
	default:
		theirs.Answer(granted.MutualCHAP, reply)
	}
	a.proved, a.next = granted.CHAP, authenticated
	return nil
}
