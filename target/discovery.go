package target

import (
	"net/netip"

	"github.com/goiser/goiser/internal/iscsi"
)

// textExchange is a text request or response that takes several PDUs.
type textExchange struct {
	taskTag, transferTag uint32
	open                 bool
	request, reply       []byte // What has come so far, and what is left to send.
}

func (c *connection) answerText(slot iscsi.Slot, pdu iscsi.PDU) error {
	x := &c.text
	switch transferTag := pdu.Get(iscsi.TransferTag); {
	case transferTag == iscsi.NoTag:
		*x = textExchange{taskTag: pdu.Get(iscsi.TaskTag), transferTag: slot.Tag(c.sequence.StatSN)}
	case !x.open || transferTag != x.transferTag || pdu.Get(iscsi.TaskTag) != x.taskTag:
		c.reject(slot, pdu, iscsi.RejectInvalidField)
		return nil
	}
	if len(x.request)+len(pdu.Data) > iscsi.MaxLoginText {
		return iscsi.Violation("a text request may have %d bytes", iscsi.MaxLoginText)
	}
	x.request = append(x.request, pdu.Data...)
	if !pdu.Has(iscsi.Continue) && len(x.reply) == 0 {
		text, err := iscsi.ParseText(x.request)
		if err != nil {
			return err
		}
		var reply iscsi.Text
		if which, found := text.Take(iscsi.KeySendTargets); found {
			c.sendTargets(which, &reply)
		}
		c.params.Renegotiate(text, &reply)
		x.request, x.reply = nil, reply.Bytes()
	}

	size := min(len(x.reply), c.params.MaxSend)
	if c.transport != TCP {
		size = min(size, iscsi.LoginSegment)
	}
	part := x.reply[:size]
	c.reply = iscsi.NewHeader(iscsi.OpTextResponse, 0, x.taskTag)
	c.reply.Set(iscsi.TransferTag, x.transferTag)
	x.reply, x.open = x.reply[size:], true
	switch {
	case len(x.reply) > 0:
		c.reply.Raise(iscsi.Continue)
	case pdu.Has(iscsi.Final):
		c.reply.Raise(iscsi.Final)
		c.reply.Set(iscsi.TransferTag, iscsi.NoTag)
		*x = textExchange{}
	}
	c.mover.SendControl(slot, &c.reply, part)
	return nil
}

// sendTargets lists the targets that the initiator asks for and may use. A normal session learns only of its own
// target.
func (c *connection) sendTargets(which string, reply *iscsi.Text) {
	all, name := which == iscsi.ValueAll, iscsi.FoldName(which)
	if c.session != nil {
		if all {
			reply.Add(iscsi.KeySendTargets, iscsi.ValueReject)
		}
		if name != "" && name != c.key.target {
			return
		}
		name = c.key.target
	}
	addresses := c.portalAddresses()
	for _, t := range c.catalog.targets {
		if (all || t == c.catalog.byName[name]) && len(c.server.grantsFor(t, c.peer)) > 0 {
			reply.Add(iscsi.KeyTargetName, t.Name)
			for _, address := range addresses {
				reply.Add(iscsi.KeyTargetAddress, address+","+portalGroup)
			}
		}
	}
}

// portalAddresses returns the portals that the initiator can reach, starting with the one that it is using. Over
// iSER, it returns only portals with the same transport.
func (c *connection) portalAddresses() (addresses []string) {
	local := c.local.Addr().WithZone("")
	used, listed := c.catalog.serving(c.transport, c.local), map[string]bool{}
	for _, p := range append([]*portal{used}, c.catalog.portals...) {
		if p == nil || c.transport != TCP && !p.offers(c.transport) {
			continue
		}
		host := p.addr.Addr()
		unreachable := host.IsLoopback() && !c.peer.loopback || host.IsUnspecified() && !p.covers(local) ||
			needsZone(host) && !needsZone(local)
		if address := targetAddress(p.advertised(local)); !listed[address] && (p == used || p.Advertise != "" || !unreachable) {
			addresses, listed[address] = append(addresses, address), true
		}
	}
	return addresses
}

// needsZone reports whether only an initiator that is bound to an interface can use an address.
func needsZone(host netip.Addr) bool { return host.Is6() && host.IsLinkLocalUnicast() }

// targetAddress returns an address in the form of RFC 7143 section 13.8, without a portal group tag. It
// always has a port, because iPXE gets the default one wrong. It has no zone, because that names an
// interface of this machine and not of the initiator's.
func targetAddress(address string) string {
	host, port, _ := splitAddress(address, iscsi.DefaultPort)
	if ip, err := netip.ParseAddr(host); err == nil {
		host = ip.WithZone("").Unmap().String()
	}
	return joinAddress(host, port)
}
