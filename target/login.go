package target

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/iscsi"
)

// portalGroup is the tag of the one group that all portals are in.
const portalGroup = "1"

var errRedirected = errors.New("the initiator was redirected")

// refusal is a failed login: the status for the initiator, and the reason for the log.
type refusal struct {
	status iscsi.LoginStatus
	reason string
}

func (r *refusal) Error() string { return r.status.String() + ": " + r.reason }

func refuse(status iscsi.LoginStatus, format string, args ...any) error {
	return &refusal{status, fmt.Sprintf(format, args...)}
}

// login is a connection's login phase.
type login struct {
	*connection
	rounds      int
	stage       iscsi.Stage
	request     []byte // The text of a request that continues.
	negotiation *iscsi.Negotiation

	declared  map[string]string // The names and the session type; nil before the first whole request.
	discovery bool
	redirect  string
	auth      authentication
}

// receive answers one PDU of the login phase.
func (l *login) receive(slot iscsi.Slot, pdu iscsi.PDU) error {
	l.rounds++
	if l.rounds == 1 {
		if pdu.Opcode() != iscsi.OpLogin {
			return iscsi.Violation("the first PDU is not a login request")
		}
		l.stage, _ = pdu.Stages()
		l.key.isid, l.cid = *pdu.ISID(), pdu.CID()
		l.sequence = iscsi.Sequence{StatSN: pdu.Get(iscsi.ExpStatSN), ExpCmdSN: pdu.Get(iscsi.CmdSN), MaxCmdSN: pdu.Get(iscsi.CmdSN)}
	}
	var reply iscsi.Text
	var tsih uint16
	next, err := l.round(pdu, &reply)
	if err == nil && next == iscsi.FullFeature {
		if err = l.finish(); err == nil {
			tsih = l.server.newTSIH()
		}
	}
	status := iscsi.LoginOK
	if err != nil {
		next = l.stage
		status, reply = l.fail(slot, err)
	}
	response := iscsi.NewHeader(iscsi.OpLoginResponse, iscsi.StageFlags(l.stage, next), pdu.Get(iscsi.TaskTag))
	*response.ISID() = l.key.isid
	response.SetTSIH(tsih)
	response.SetLoginStatus(status)
	l.stage = next
	l.mover.SendControl(slot, &response, reply.Bytes())
	return nil
}

// fail makes the connection end after this login response, and returns the response's status and keys.
func (l *login) fail(slot iscsi.Slot, cause error) (iscsi.LoginStatus, iscsi.Text) {
	if errors.Is(cause, errRedirected) {
		l.closeAfter(slot, cause)
		// RFC 7143 section 13.8 forbids a portal group tag here, and FreeBSD would take one as part of the port.
		return iscsi.LoginMovedTemporarily, iscsi.Text{{Key: iscsi.KeyTargetAddress, Value: targetAddress(l.redirect)}}
	}
	refused, ok := errors.AsType[*refusal](cause)
	if !ok {
		refused = &refusal{iscsi.LoginInitiatorError, cause.Error()}
	}
	l.closeAfter(slot, refused)
	return refused.status, nil
}

// round handles one request, and returns the stage that follows it.
func (l *login) round(pdu iscsi.PDU, reply *iscsi.Text) (iscsi.Stage, error) {
	next, err := l.checkHeader(pdu)
	if err != nil {
		return 0, err
	}
	l.request = append(l.request, pdu.Data...)
	if pdu.Has(iscsi.Continue) {
		return l.stage, nil
	}
	text, err := iscsi.ParseText(l.request)
	l.request = nil
	if err != nil {
		return 0, err
	}
	if err := l.identify(pdu, &text, reply); err != nil {
		return 0, err
	}
	if l.stage == iscsi.SecurityStage {
		if err := l.auth.step(&text, reply); err != nil {
			return 0, err
		}
	}
	switch {
	case l.auth.passed() && l.redirect != "":
		return 0, errRedirected
	case l.auth.passed():
		l.peer.proved = l.auth.proved
	case l.auth.underWay() || l.stage == iscsi.SecurityStage && next == l.stage:
		next = l.stage
	default:
		return 0, refuse(iscsi.LoginAuthFailed, "CHAP is required, and the initiator did not offer it")
	}
	return next, l.negotiate(text, reply)
}

// checkHeader returns the stage that a request asks for.
func (l *login) checkHeader(pdu iscsi.PDU) (iscsi.Stage, error) {
	current, next := pdu.Stages()
	switch {
	case pdu.Opcode() != iscsi.OpLogin:
		return 0, refuse(iscsi.LoginInvalidRequest, "a PDU of type %#02x came during login", byte(pdu.Opcode()))
	case pdu.MinVersion() != 0:
		return 0, refuse(iscsi.LoginBadVersion, "the initiator needs version %d", pdu.MinVersion())
	case l.rounds > iscsi.MaxLoginRounds:
		return 0, fmt.Errorf("a login may take %d requests", iscsi.MaxLoginRounds)
	case len(l.request)+len(pdu.Data) > iscsi.MaxLoginText:
		return 0, fmt.Errorf("a login request may have %d bytes of text", iscsi.MaxLoginText)
	case *pdu.ISID() != l.key.isid:
		return 0, iscsi.Violation("the ISID changed during login")
	case current != l.stage || current > iscsi.OperationalStage:
		return 0, iscsi.Violation("a login request is for stage %d, out of turn", current)
	case !pdu.Has(iscsi.Transit):
		return current, nil
	case pdu.Has(iscsi.Continue) || next <= current || next != iscsi.OperationalStage && next != iscsi.FullFeature:
		return 0, iscsi.Violation("a login request cannot go from stage %d to %d", current, next)
	}
	return next, nil
}

// identify takes the keys that name the initiator, the target and the session type. Some initiators repeat them
// in later requests.
func (l *login) identify(pdu iscsi.PDU, text, reply *iscsi.Text) error {
	first := l.declared == nil
	if first {
		l.declared = map[string]string{iscsi.KeySessionType: iscsi.ValueNormal}
	}
	for _, key := range []string{iscsi.KeyInitiatorName, iscsi.KeyTargetName, iscsi.KeySessionType} {
		if value, found := text.Take(key); found && first {
			l.declared[key] = value
		} else if found && !strings.EqualFold(value, l.declared[key]) {
			return iscsi.Violation("%s changed during login", key)
		}
		if slices.ContainsFunc(*text, func(p iscsi.Pair) bool { return p.Key == key }) {
			return iscsi.Violation("the key %s was sent twice", key)
		}
	}
	if !first {
		return nil
	}
	initiator, err := l.name(iscsi.KeyInitiatorName)
	if err != nil {
		return err
	}
	l.peer.name, l.key.initiator = initiator, iscsi.FoldName(initiator)
	switch kind := l.declared[iscsi.KeySessionType]; kind {
	case iscsi.ValueDiscovery:
		l.discovery, l.auth.grants = true, l.catalog.discovery
	case iscsi.ValueNormal:
		err = l.findTarget()
		reply.Add(iscsi.KeyPortalGroupTag, portalGroup)
	default:
		return refuse(iscsi.LoginBadSessionType, "%.40q is neither Normal nor Discovery", kind)
	}
	switch {
	case err != nil || pdu.TSIH() == 0:
		return err
	case l.server.hasSession(l.key):
		return refuse(iscsi.LoginTooManyConnections, "a session has one connection")
	}
	return refuse(iscsi.LoginNoSession, "the initiator wants to join a session that has ended")
}

func (l *login) name(key string) (string, error) {
	if l.declared[key] == "" {
		return "", refuse(iscsi.LoginMissingParameter, "the first request has no %s", key)
	}
	if err := iscsi.CheckName(l.declared[key]); err != nil {
		return "", fmt.Errorf("%s: %w", key, err)
	}
	return l.declared[key], nil
}

func (l *login) findTarget() error {
	name, err := l.name(iscsi.KeyTargetName)
	if err != nil {
		return err
	}
	l.key.target = iscsi.FoldName(name)
	target := l.catalog.byName[l.key.target]
	if target == nil {
		return refuse(iscsi.LoginNotFound, "discovery lists the names that exist")
	}
	l.auth.grants = l.server.grantsFor(target, l.peer)
	if len(l.auth.grants) == 0 {
		return refuse(iscsi.LoginForbidden, "no access rule or host matches this initiator's name and address")
	}
	l.redirect = target.Redirect
	return nil
}

// negotiate answers the operational keys. It proposes none, since that would cost a round which some
// iSER initiators have no receive for.
func (l *login) negotiate(text iscsi.Text, reply *iscsi.Text) error {
	if slices.Contains(text, iscsi.Pair{Key: "ImmediateData", Value: "No"}) {
		l.negotiation.Wishes[iscsi.ImmediateData] = iscsi.No
	}
	l.mover.Wish(&l.negotiation.Wishes)
	if l.discovery && l.transport == TCP {
		l.negotiation.Wishes[iscsi.MaxRecvDataSegmentLength] = iscsi.LoginSegment
	}
	if err := l.negotiation.Receive(text, reply); err != nil {
		return err
	}
	// A discovery session declares MaxRecvDataSegmentLength too. Until FreeBSD has the target's value, it accepts
	// less data than it has declared itself.
	if l.stage == iscsi.OperationalStage && l.transport == TCP {
		l.negotiation.Offer(reply, iscsi.MaxRecvDataSegmentLength)
	}
	if len(reply.Bytes()) > iscsi.LoginSegment {
		return fmt.Errorf("the answers to its keys need more than %d bytes", iscsi.LoginSegment)
	}
	return nil
}

// finish starts the full feature phase, ahead of the response that announces it.
func (l *login) finish() error {
	l.params = l.negotiation.Params(true)
	l.params.Discovery = l.discovery
	if l.transport != TCP && !l.params.RDMA && !l.discovery {
		return refuse(iscsi.LoginMissingParameter, "an iSER session needs RDMAExtensions=Yes")
	}
	if err := l.mover.Enable(&l.params); err != nil {
		return refuse(iscsi.LoginNoResources, "%v", err)
	}
	if l.discovery {
		if !l.catalog.allowsDiscovery(l.peer) {
			return refuse(iscsi.LoginAuthFailed, "the credentials changed during the login")
		}
		l.login, l.deadline = nil, l.now.Add(discoveryTimeout)
		return nil
	}
	ctx, cancel := context.WithDeadline(l.ctx, l.deadline.Add(-housekeepingInterval))
	defer cancel()
	if err := l.server.register(ctx, l.connection); err != nil {
		return err
	}
	l.sequence.MaxCmdSN += uint32(l.capacity.Commands - 1)
	l.login, l.deadline = nil, l.now.Add(housekeepingInterval)
	l.log(zap.InfoLevel, "session started")
	return nil
}
