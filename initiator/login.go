package initiator

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
)

const maxRedirects = 8

// loginPause follows each login response on an RDMA device. tgt enters the next login stage only when it sees
// the completion of its own response, and fails a request that arrives before that, as one can on Soft-RoCE.
const loginPause = 10 * time.Millisecond

// dial connects and logs in.
func (d *dialer) dial(ctx context.Context) (*session, error) {
	if d.keyring != nil {
		return d.keyring.logIn(ctx, *d)
	}
	return d.followRedirects(ctx)
}

// followRedirects logs in with the credentials of the URL, wherever the target sends it.
func (d *dialer) followRedirects(caller context.Context) (*session, error) {
	ctx, cancel := context.WithTimeout(caller, d.options.LoginTimeout)
	defer cancel()
	at := d.url
	for range maxRedirects {
		s, err := d.dialPortal(ctx, at)
		var moved redirect
		switch {
		case err == nil:
			return s, nil
		case caller.Err() != nil:
			return nil, caller.Err()
		case errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, ErrTCPOnly) && !errors.Is(err, ErrTimeout):
			return nil, fmt.Errorf("login %w with no answer from %s; check that it is a portal and can be reached", ErrTimeout, at.Address())
		case !errors.As(err, &moved):
			return nil, err
		}
		portal, _, _ := strings.Cut(string(moved), ",")
		if at.Host, at.Port, err = parsePortal(portal); err != nil {
			return nil, iscsi.Violation("the target redirects to %.80q, which is no address", string(moved))
		}
	}
	return nil, fmt.Errorf("the login was redirected %d times; check the targets for a loop", maxRedirects)
}

// redirect is a target's answer that it is at another address.
type redirect string

func (r redirect) Error() string { return "the target has moved" }

func (d *dialer) dialPortal(ctx context.Context, at URL) (*session, error) {
	s, err := d.connect(ctx, at)
	if err != nil {
		return nil, err
	}
	l := newLogin(d, s)
	if err := l.run(ctx); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// login takes a session through the security stage and the operational stage.
type login struct {
	*dialer
	session *session
	auth    authenticator
	keys    *iscsi.Negotiation

	stage     iscsi.Stage
	mayLeave  bool       // Whether the request asks to leave the stage.
	request   iscsi.Text // What the next request says.
	response  []byte     // The text of a response that takes several PDUs.
	continued bool       // Whether more of that is to come.
}

func newLogin(d *dialer, s *session) *login {
	l := &login{dialer: d, session: s, auth: authenticator{url: d.url}, keys: iscsi.NewNegotiation(iscsi.BaseWishes()), mayLeave: true}
	if d.url.Transport == TCP {
		l.keys.Wishes[iscsi.HeaderDigest], l.keys.Wishes[iscsi.DataDigest] = d.url.headerDigest.most(), d.url.dataDigest.most()
	}
	s.mover.Wish(&l.keys.Wishes)
	s.port.name = iscsi.FoldName(d.url.Target)

	l.request.Add(iscsi.KeyInitiatorName, d.options.InitiatorName)
	if l.discovers() {
		l.request.Add(iscsi.KeySessionType, iscsi.ValueDiscovery)
	} else {
		l.request.Add(iscsi.KeySessionType, iscsi.ValueNormal)
		l.request.Add(iscsi.KeyTargetName, d.url.Target)
	}
	l.auth.begin(&l.request)
	return l
}

// most returns the highest value of a digest's key that the URL accepts.
func (d digest) most() int {
	if d == digestNone {
		return iscsi.No
	}
	return iscsi.Yes
}

func (l *login) discovers() bool { return l.url.Target == "" }

func (l *login) run(ctx context.Context) error {
	for range iscsi.MaxLoginRounds {
		h := iscsi.NewHeader(iscsi.OpLogin, iscsi.StageFlags(l.stage, l.nextStage()), loginTag)
		h.SetImmediate()
		*h.ISID() = l.isid
		text := l.request.Bytes()
		l.request = nil
		err := l.session.roundTrip(ctx, h, text, l.receive)
		if err == nil && l.url.Transport == ISER {
			pause(ctx, loginPause)
		}
		if closedByPeer(err) {
			return fmt.Errorf("the peer closed the connection during login (%w); check that it is a portal for %s://, and see its log", err, l.url.Transport)
		} else if err != nil || l.stage == iscsi.FullFeature {
			return err
		}
	}
	return iscsi.Violation("the login did not end within %d rounds", iscsi.MaxLoginRounds)
}

// nextStage returns the stage that the request asks for.
func (l *login) nextStage() iscsi.Stage {
	switch {
	case l.continued || !l.mayLeave:
		return l.stage
	case l.stage == iscsi.SecurityStage:
		return iscsi.OperationalStage
	}
	return iscsi.FullFeature
}

// receive handles a login response. It runs inside the datamover's callback, so that the PDU after the last
// response is already read with the negotiated parameters.
func (l *login) receive(pdu iscsi.PDU) error {
	if l.heard != nil {
		l.heard()
	}
	asked := l.nextStage()
	l.response = append(l.response, pdu.Data...)
	if len(l.response) > iscsi.MaxLoginText {
		return iscsi.Violation("a login response has more than %d bytes", iscsi.MaxLoginText)
	}
	l.continued = pdu.Has(iscsi.Continue)
	if l.continued {
		return nil
	}
	text, err := iscsi.ParseText(l.response)
	l.response = nil
	if status := pdu.LoginStatus(); status != iscsi.LoginOK {
		return l.refusal(status, text)
	} else if err != nil {
		return err
	}
	if tag, found := text.Take(iscsi.KeyPortalGroupTag); found {
		l.session.port.tag = tag
	}
	if l.stage == iscsi.SecurityStage {
		if l.mayLeave, err = l.auth.receive(&text, &l.request); err != nil {
			return err
		}
	}
	if err := l.keys.Receive(text, &l.request); err != nil || !pdu.Has(iscsi.Transit) {
		return err
	}
	if _, next := pdu.Stages(); next != asked || asked == l.stage {
		return iscsi.Violation("the target went from login stage %d to %d unasked", l.stage, next)
	}
	l.stage = asked
	if l.stage == iscsi.FullFeature {
		return l.finish()
	}
	l.offer()
	return l.auth.finish()
}

// offer names every key at once, which saves a round with targets that would propose the rest.
func (l *login) offer() {
	l.keys.Offer(&l.request, iscsi.HeaderDigest, iscsi.DataDigest)
	// A digest that the URL does not ask for is the second choice.
	for i, pair := range l.request {
		if pair.Value == "CRC32C" && (pair.Key == "HeaderDigest" && l.url.headerDigest == "" || pair.Key == "DataDigest" && l.url.dataDigest == "") {
			l.request[i].Value = "None,CRC32C"
		}
	}
	l.keys.Offer(&l.request, iscsi.DefaultTime2Wait, iscsi.DefaultTime2Retain, iscsi.ErrorRecoveryLevel)
	if l.discovers() || l.url.Transport == TCP {
		l.keys.Offer(&l.request, iscsi.MaxRecvDataSegmentLength)
	} else {
		l.keys.Offer(&l.request, iscsi.RDMAExtensions, iscsi.InitiatorRecvDataSegmentLength, iscsi.TargetRecvDataSegmentLength)
	}
	if !l.discovers() {
		l.keys.Offer(&l.request, iscsi.InitialR2T, iscsi.ImmediateData, iscsi.MaxBurstLength, iscsi.FirstBurstLength,
			iscsi.MaxOutstandingR2T, iscsi.MaxConnections, iscsi.DataPDUInOrder, iscsi.DataSequenceInOrder)
	}
}

func (l *login) finish() error {
	s := l.session
	s.params = l.keys.Params(false)
	s.params.Discovery = l.discovers()
	switch {
	case l.url.Transport != TCP && !l.discovers() && !s.params.RDMA:
		return fmt.Errorf("%w: the target declined RDMAExtensions; enable iSER on it, or use iscsi://", ErrTCPOnly)
	case l.url.Transport == TCP && s.params.RDMA:
		return iscsi.Violation("the target wants RDMAExtensions on TCP")
	case l.url.headerDigest == digestCRC32C && !s.params.HeaderDigest, l.url.dataDigest == digestCRC32C && !s.params.DataDigest:
		return errors.New("the target declined a digest that the URL asks for; enable it there, or remove the argument")
	}
	return s.mover.Enable(&s.params)
}

func (l *login) refusal(status iscsi.LoginStatus, text iscsi.Text) error {
	remedy := "see the target's log"
	switch status {
	case iscsi.LoginMovedTemporarily, iscsi.LoginMovedPermanently:
		address, _ := text.Take(iscsi.KeyTargetAddress)
		return redirect(address)
	case iscsi.LoginAuthFailed:
		remedy = l.auth.remedy()
	case iscsi.LoginInitiatorError: // That is how tgt refuses a CHAP answer that it cannot read.
		if l.auth.step == awaitChallenge || l.auth.step == awaitProof {
			remedy = l.auth.remedy()
		}
	case iscsi.LoginForbidden:
		remedy = "allow " + l.options.InitiatorName + " and its address on the target"
	case iscsi.LoginNotFound, iscsi.LoginRemoved:
		remedy = fmt.Sprintf("list those that %s may use with `iser-init discover %v`", l.options.InitiatorName, l.url.portal())
	case iscsi.LoginUnavailable, iscsi.LoginNoResources:
		remedy = "try again later"
	}
	return &LoginError{Status: status, remedy: remedy}
}
