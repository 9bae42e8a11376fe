package initiator

import (
	"cmp"
	"fmt"

	"github.com/goiser/goiser/internal/iscsi"
)

// defaultAlgorithms has SHA-256 last, because tgt takes its number for SHA-1.
const defaultAlgorithms = iscsi.SHA3256 + "," + iscsi.SHA1 + "," + iscsi.MD5 + "," + iscsi.SHA256

// authStep is what the target is to send next.
type authStep int

const (
	awaitMethod authStep = iota
	awaitChallenge
	awaitProof
	authenticated
)

// authenticator is the initiator's side of the security stage.
type authenticator struct {
	url       URL
	step      authStep
	challenge *iscsi.Challenge // Ours, for mutual CHAP.
}

func (a *authenticator) mutual() bool { return a.url.TargetCHAP.User != "" }

func (a *authenticator) algorithms() string {
	return string(cmp.Or(a.url.algorithm, defaultAlgorithms))
}

func (a *authenticator) begin(to *iscsi.Text) {
	methods := iscsi.ValueNone
	if a.url.CHAP.User != "" {
		methods = iscsi.ValueCHAP + "," + iscsi.ValueNone
	}
	to.Add(iscsi.KeyAuthMethod, methods)
}

// receive takes its keys from a response and adds the answers. It reports whether the request that
// carries them may ask to leave the stage.
func (a *authenticator) receive(from, to *iscsi.Text) (mayLeave bool, err error) {
	switch a.step {
	case awaitMethod:
		err = a.takeMethod(from, to)
	case awaitChallenge:
		err = a.takeChallenge(from, to)
	case awaitProof:
		err = a.takeProof(from)
	}
	return a.step != awaitChallenge, err
}

func (a *authenticator) takeMethod(from, to *iscsi.Text) error {
	switch method, found := from.Take(iscsi.KeyAuthMethod); {
	case !found:
	case method == iscsi.ValueNone:
		a.step = authenticated
	case method == iscsi.ValueCHAP && a.url.CHAP.User != "":
		a.step = awaitChallenge
		to.Add(iscsi.KeyCHAPAlgorithm, a.algorithms())
	default:
		return fmt.Errorf("%w: %s", ErrAuthentication, a.remedy())
	}
	return nil
}

func (a *authenticator) takeChallenge(from, to *iscsi.Text) error {
	chosen, _ := from.Take(iscsi.KeyCHAPAlgorithm)
	if !iscsi.ListHas(a.algorithms(), chosen) {
		return fmt.Errorf("%w: %s", ErrAuthentication, a.remedy())
	}
	theirs, err := iscsi.TakeChallenge(iscsi.Algorithm(chosen), from)
	if theirs == nil {
		return cmp.Or(err, iscsi.Violation("the target sent no CHAP challenge"))
	}
	theirs.Answer(a.url.CHAP, to)
	a.step = awaitProof
	if a.mutual() {
		a.challenge = iscsi.NewChallenge(theirs.Algorithm(), to)
	}
	return nil
}

func (a *authenticator) takeProof(from *iscsi.Text) error {
	name, _ := from.Take(iscsi.KeyCHAPName)
	response, _ := from.Take(iscsi.KeyCHAPResponse)
	if a.mutual() && !a.challenge.Verify(a.url.TargetCHAP, name, response) {
		return fmt.Errorf("%w: the target did not prove itself; check target_user and target_password", ErrAuthentication)
	}
	a.step = authenticated
	return nil
}

// finish refuses a target that leaves the stage without the proof that was asked of it.
func (a *authenticator) finish() error {
	switch {
	case a.mutual() && (a.challenge == nil || a.step != authenticated):
		return fmt.Errorf("%w: the target skipped mutual CHAP; set it up there, or remove the target's credentials", ErrAuthentication)
	case a.step == awaitChallenge:
		return iscsi.Violation("the target chose CHAP and then skipped it")
	}
	return nil
}

// remedy says what to do about a refusal at the present step.
func (a *authenticator) remedy() string {
	const otherHash = "add ?auth=md5 to the URL"
	switch {
	case a.url.CHAP.User == "":
		return "the target wants CHAP, so give a user and a secret"
	case a.step == awaitChallenge:
		return "the target took none of the CHAP hashes offered, so " + otherHash
	case a.url.algorithm == iscsi.SHA256:
		return "check the CHAP user and secret or, if the target is tgt, " + otherHash
	case a.mutual():
		return "check the CHAP user and secret, and that the target has credentials of its own"
	}
	return "check the CHAP user and secret"
}
