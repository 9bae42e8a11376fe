package initiator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/goiser/goiser/internal/iscsi"
)

// maxDiscoveryText has room for tens of thousands of targets.
const maxDiscoveryText = 16 << 20

// Target is a target that a portal knows of.
type Target struct {
	Name    string   `json:"name"`
	Portals []Portal `json:"portals"`
}

// Portal is an address of a target.
type Portal struct {
	// Address is host:port, with IPv6 in brackets.
	Address  string `json:"address"`
	GroupTag uint16 `json:"group_tag"`
}

// Discover lists the targets that a portal shows to this initiator. It ignores the URL's target and LUN.
func Discover(ctx context.Context, url string, options Options) ([]Target, error) {
	if err := options.complete(); err != nil {
		return nil, err
	}
	u, err := options.resolve(url)
	if err != nil {
		return nil, err
	}
	d := dialer{options: &options, url: u.portal(), isid: NewISID(), depth: 1, diagnose: true}
	targets, err := d.discover(ctx)
	if err != nil {
		return nil, fmt.Errorf("%v: %w", d.url, err)
	}
	return targets, nil
}

func (d *dialer) discover(caller context.Context) ([]Target, error) {
	s, err := d.dial(caller)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(caller, d.options.CommandTimeout)
	defer cancel()
	text, err := s.sendTargets(ctx)
	if err != nil {
		s.close()
		if errors.Is(err, context.DeadlineExceeded) && caller.Err() == nil {
			err = ErrTimeout
		}
		return nil, fmt.Errorf("list the targets: %w; see the target's log", err)
	}
	s.logOut(ctx)
	return parseTargets(text, d.url)
}

// sendTargets fetches the whole answer, one PDU for each request.
func (s *session) sendTargets(ctx context.Context) (iscsi.Text, error) {
	var answer []byte
	request := iscsi.Text{{Key: iscsi.KeySendTargets, Value: iscsi.ValueAll}}.Bytes()
	h := iscsi.NewHeader(iscsi.OpText, iscsi.Final, textTag)
	h.Set(iscsi.TransferTag, iscsi.NoTag)
	for final := false; !final; request = nil {
		err := s.roundTrip(ctx, h, request, func(pdu iscsi.PDU) error {
			final = pdu.Has(iscsi.Final)
			h.SetLUN(pdu.LUN())
			h.Set(iscsi.TransferTag, pdu.Get(iscsi.TransferTag))
			answer = append(answer, pdu.Data...)
			if len(answer) > maxDiscoveryText {
				return iscsi.Violation("the list has more than %d bytes", maxDiscoveryText)
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return iscsi.ParseText(answer)
}

func parseTargets(text iscsi.Text, asked URL) ([]Target, error) {
	var targets []Target
	for _, pair := range text {
		switch last := len(targets) - 1; {
		case pair.Key == iscsi.KeySendTargets:
			return nil, fmt.Errorf("the portal answered %.20q to SendTargets; give the target's name in the URL", pair.Value)
		case pair.Key == iscsi.KeyTargetName:
			targets = append(targets, Target{Name: pair.Value})
		case pair.Key == iscsi.KeyTargetAddress && last >= 0:
			targets[last].Portals = append(targets[last].Portals, parseTargetAddress(pair.Value))
		}
	}
	for i := range targets {
		if targets[i].Portals == nil { // A target without an address is at the portal that was asked.
			targets[i].Portals = []Portal{{Address: asked.Address(), GroupTag: 1}}
		}
	}
	return targets, nil
}

// parseTargetAddress keeps an address that it cannot read as it came.
func parseTargetAddress(value string) Portal {
	address, tagText, _ := strings.Cut(value, ",")
	tag, _ := strconv.ParseUint(cmp.Or(tagText, "1"), 10, 16)
	if host, port, err := parsePortal(address); err == nil {
		address = URL{Host: host, Port: port}.Address()
	}
	return Portal{Address: address, GroupTag: uint16(tag)}
}
