package misbehave

import (
	"bytes"
	"maps"
	"regexp"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/test/internal/tap"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

// offence is something that must end the connection, and words from the reason in the log.
type offence struct {
	reason string
	commit func(p *rig.Peer)
}

func filled(size int) []byte { return bytes.Repeat([]byte{0xbd}, size) }

func writeCommand(p *rig.Peer, size int) iscsi.Header {
	return p.Command(0, scsi.Write(0, uint32(size/block), false), iscsi.Writes, size)
}

func readCommand(p *rig.Peer) iscsi.Header {
	return p.Command(0, scsi.Read(0, 8), iscsi.Reads, 8*block)
}

func with(h iscsi.Header, field iscsi.Field, value uint32) iscsi.Header {
	h.Set(field, value)
	return h
}

func beforeLogin(reason string, commit func(p *rig.Peer)) offence { return offence{reason, commit} }

func inSession(reason string, commit func(p *rig.Peer), keys ...string) offence {
	return offence{reason, func(p *rig.Peer) {
		login(p, rig.TargetName, keys...)
		commit(p)
	}}
}

// unsolicited starts a write of 16 blocks, and follows it with a Data-Out that spoil has changed.
func unsolicited(size int, spoil func(*iscsi.Header)) offence {
	return inSession("unsolicited Data-Out", func(p *rig.Peer) {
		command := writeCommand(p, 16*block)
		command[1] &^= byte(iscsi.Final)
		p.Send(command, nil)
		h := iscsi.NewDataOut(0, command.Get(iscsi.TaskTag), iscsi.NoTag, 0)
		spoil(&h)
		p.Send(h, filled(size))
	})
}

// solicited answers the R2T of a write of 8 blocks with a Data-Out that spoil has changed.
func solicited(reason string, size int, spoil func(*iscsi.Header)) offence {
	return inSession(reason, func(p *rig.Peer) {
		p.Send(writeCommand(p, 8*block), nil)
		r2t := p.Expect(iscsi.OpR2T)
		h := iscsi.NewDataOut(0, r2t.Get(iscsi.TaskTag), r2t.Get(iscsi.TransferTag), 0)
		h.Raise(iscsi.Final)
		spoil(&h)
		p.Send(h, filled(size))
	})
}

func set(field iscsi.Field, value uint32) func(*iscsi.Header) {
	return func(h *iscsi.Header) { h.Set(field, value) }
}

func asIs(*iscsi.Header) {}

func commonOffences() map[string]offence {
	names := []string{"InitiatorName=" + rig.InitiatorName, "TargetName=" + rig.TargetName}
	return map[string]offence{
		"CommandBeforeLogin": beforeLogin("not a login request", func(p *rig.Peer) { p.Send(writeCommand(p, block), filled(block)) }),
		"CommandDuringLogin": beforeLogin("came during login", func(p *rig.Peer) {
			p.Step(iscsi.OperationalStage, iscsi.OperationalStage, names...)
			p.Send(writeCommand(p, block), filled(block))
		}),
		"StageSkipped": beforeLogin("out of turn", func(p *rig.Peer) { p.Step(iscsi.FullFeature, iscsi.FullFeature, names...) }),
		"BrokenText":   beforeLogin("key=value", func(p *rig.Peer) { p.Step(iscsi.SecurityStage, iscsi.FullFeature, "nonsense") }),
		"SecondLogin":  inSession("after login", func(p *rig.Peer) { p.Send(p.Request(iscsi.OpLogin, 0, true), nil) }),
		"CmdSNSkipped": inSession("command number", func(p *rig.Peer) { p.Send(with(readCommand(p), iscsi.CmdSN, p.CmdSN+1), nil) }),

		"ImmediateRefused": inSession("immediate data", func(p *rig.Peer) { p.Send(writeCommand(p, block), filled(block)) }),
		"ImmediateOverrun": inSession("immediate data", func(p *rig.Peer) { p.Send(writeCommand(p, block), filled(2*block)) }, "ImmediateData=Yes"),
		"ImmediateOnARead": inSession("immediate data", func(p *rig.Peer) { p.Send(readCommand(p), filled(block)) }, "ImmediateData=Yes"),

		"UnsolicitedRefused":  inSession("neither asked for", func(p *rig.Peer) { p.Send(iscsi.NewDataOut(0, 1, iscsi.NoTag, 0), filled(block)) }, "InitialR2T=Yes"),
		"UnsolicitedOverrun":  unsolicited(9*block, asIs),
		"UnsolicitedOffset":   unsolicited(block, set(iscsi.BufferOffset, 1<<32-block)),
		"InventedTransferTag": inSession("Data-Out", func(p *rig.Peer) { p.Send(iscsi.NewDataOut(0, 1, 77, 0), filled(block)) }),
	}
}

func tcpOffences() map[string]offence {
	damage := func(fromEnd int) func(p *rig.Peer) {
		return func(p *rig.Peer) {
			wire := p.Encode(writeCommand(p, block), filled(block))
			wire[len(wire)-fromEnd]++
			_, _ = p.Conn.Write(wire)
		}
	}
	return map[string]offence{
		"DataOutOverrun": solicited("ends at byte", 9*block, asIs),
		"DataOutShort":   solicited("ends at byte", 7*block, asIs),
		"DataOutOffset":  solicited("for offset", 8*block, set(iscsi.BufferOffset, block)),
		"DataOutTag":     solicited("another task's", 8*block, set(iscsi.TaskTag, 999)),
		"HugeSegment": inSession("over the limit", func(p *rig.Peer) {
			h := writeCommand(p, block)
			h.SetDataLength(1<<24 - 1)
			_, _ = p.Conn.Write(h[:])
		}),
		"HeaderDigest": inSession("header digest", damage(block+1), "HeaderDigest=CRC32C"),
		"DataDigest":   inSession("data digest", damage(block), "DataDigest=CRC32C"),
	}
}

func iserOffences() map[string]offence {
	onISER := func(reason string, commit func(p *rig.Peer, c *iserConn)) offence {
		return inSession(reason, func(p *rig.Peer) { commit(p, p.Conn.(*iserConn)) })
	}
	message := func(reason string, spoil func(message []byte) []byte) offence {
		return onISER(reason, func(p *rig.Peer, c *iserConn) {
			c.post(&verbs.Send{Head: c.span(spoil(c.frame(p.Encode(p.Request(iscsi.OpNOPOut, iscsi.Final, true), filled(8)))))})
		})
	}
	offences := map[string]offence{
		"ShortMessage": message("not an iSER control", func(m []byte) []byte { return m[:iserHeaderSize+1] }),
		"ShortData":    message("declares 8 bytes", func(m []byte) []byte { return m[:len(m)-1] }),
		"LongMessage":  message("too long", func(m []byte) []byte { return append(m, filled(messageSize)...) }),
		"ISEROpcode":   message("not an iSER control", func(m []byte) []byte { return append([]byte{0x70}, m[1:]...) }),
		"Invalidation": onISER("cannot be invalidated", func(p *rig.Peer, c *iserConn) {
			c.post(&verbs.Send{Head: c.span(c.frame(p.Encode(readCommand(p), nil))), Invalidate: 1 << 20})
		}),
	}
	for direction, command := range map[string]func(*rig.Peer) iscsi.Header{
		"Read":  readCommand,
		"Write": func(p *rig.Peer) iscsi.Header { return writeCommand(p, 8*block) },
	} {
		offer := func(reason string, spoil func(*iserConn)) offence {
			return onISER(reason, func(p *rig.Peer, c *iserConn) {
				spoil(c)
				p.Send(command(p), nil)
			})
		}
		offences[direction+"WithoutKey"] = offer("without a key", func(c *iserConn) { c.offer.Key = 0 })
		offences[direction+"WithWrongKey"] = offer("an invalid key", func(c *iserConn) { c.offer.Key ^= 1 << 19 })
		offences[direction+"OutOfRange"] = offer("out of bounds", func(c *iserConn) { c.offer.Address += uint64(len(c.data) - block) })
	}
	return offences
}

// expectEnd checks that the target hangs up for the reason, without having answered a command.
func (s *fixture) expectEnd(t *testing.T, p *rig.Peer, reason string) {
	t.Helper()
	for _, pdu := range p.ExpectClose() {
		if op := pdu.Opcode(); op == iscsi.OpResponse || op == iscsi.OpDataIn {
			t.Errorf("the target answered with %x", pdu.Header[:])
		}
	}
	p.Conn.Close()
	if !isZero(s.unharmed()) {
		t.Error("the disk was written")
	}
	if !regexp.MustCompile(`127\.0\.0\.1:\d+.*` + regexp.QuoteMeta(reason)).MatchString(s.Log.String()) {
		t.Errorf("the log does not give the peer, and say %q", reason)
	}
}

func TestOffenceEndsOnlyItsConnection(t *testing.T) {
	t.Parallel()
	for transport, offences := range map[iscsi.Transport]map[string]offence{iscsi.TCP: tcpOffences(), iscsi.ISERTCP: iserOffences()} {
		maps.Copy(offences, commonOffences())
		for name, o := range offences {
			t.Run(string(transport)+"/"+name, func(t *testing.T) {
				s := newFixture(t)
				p := s.offender(transport)
				o.commit(p)
				s.expectEnd(t, p, o.reason)
			})
		}
	}
}

func TestMissingDataOutFailsItsCommand(t *testing.T) {
	skip := func(h *iscsi.Header) {
		h.Raise(iscsi.Final)
		h.Set(iscsi.DataSN, 1)
	}
	for _, c := range []struct {
		transport iscsi.Transport
		offence
	}{{iscsi.TCP, solicited("", 8*block, skip)}, {iscsi.TCP, unsolicited(block, skip)}, {iscsi.ISERTCP, unsolicited(block, skip)}} {
		s := newFixture(t)
		p := s.offender(c.transport)
		c.commit(p)
		if reply := p.Finish(nil); reply.Sense.Key != scsi.KeyAbortedCommand || !isZero(read(t, p, transfer)) {
			t.Errorf("%s: got %v, %v, or the disk was written", c.transport, reply.Status, reply.Sense)
		}
	}
}

// These mistakes have an answer of their own, or none, and the session goes on.
func TestLesserMistakes(t *testing.T) {
	for _, transport := range transports() {
		t.Run(string(transport), func(t *testing.T) {
			s := newFixture(t)
			p := s.offender(transport)
			login(p, rig.TargetName)

			next := p.CmdSN
			p.Send(with(readCommand(p), iscsi.CmdSN, next-1), nil)
			p.Send(with(readCommand(p), iscsi.CmdSN, next+1<<20), nil)
			p.Send(iscsi.NewDataOut(0, 999, iscsi.NoTag, 0), filled(block))
			p.CmdSN = next
			for _, op := range []iscsi.Opcode{iscsi.OpSNACK, iscsi.OpResponse, 0x1f} {
				p.Send(p.Request(op, iscsi.Final, true), nil)
				p.Expect(iscsi.OpReject)
			}

			// Each leaves part of a buffer unfilled, in which the secret may still be.
			p.Do(0, scsi.ModeSense6(0x3f, 255), 0, nil)
			p.Do(0, scsi.Inquiry(0xffff), transfer, nil)
			p.Do(0, scsi.Read(diskSize/block-1, transfer/block), transfer, nil)
			p.Do(0, scsi.Read(0, 1), transfer, nil)
			p.Do(0, scsi.Write(0, transfer/block, false), transfer, nil)
			p.Do(0, scsi.Write(0, transfer/block, false), 0, filled(block+1))
			p.Do(0, scsi.WriteSame16(0, 8, false), 0, filled(1))
			p.Do(0, scsi.Read(0, transfer/block), 0, filled(transfer))
			read(t, p, transfer)
			p.Conn.Close()
			s.unharmed()
		})
	}
}

// The offender is told the key and the address of a buffer that is open to a victim's write, or was
// open to its own.
func TestRDMAAtTheTargetsBuffers(t *testing.T) {
	write := func(c *iserConn, at verbs.Remote) { c.post(&verbs.Write{From: c.span(filled(block)), To: at}) }
	fetch := func(c *iserConn, at verbs.Remote) {
		c.post(&verbs.Read{From: at, To: verbs.Span{Bytes: c.data[:block], Key: c.region.RemoteKey()}})
	}
	for name, aim := range map[string]func(*iserConn, verbs.Remote){"Write": write, "Read": fetch} {
		for _, whose := range []string{"Foreign", "Stale", "Local"} {
			t.Run(name+whose, func(t *testing.T) {
				sinks := make(chan *verbs.Bind, 1)
				s := newFixture(t, target.Portal{Address: "127.0.0.1:0", Transports: []target.Transport{target.ISER}, Provider: tap.Provider{
					Provider: iwarp.New(iwarp.Options{}),
					Posting: func(requests []verbs.Request) {
						for _, request := range requests {
							if bind, ok := request.(*verbs.Bind); ok {
								sinks <- new(*bind)
							}
						}
					},
				}})
				s.Address = s.Addrs()[1].String()
				victim, p := connect(t, iscsi.ISERTCP, s.Address), s.offender(iscsi.ISERTCP)
				login(victim, otherTarget)
				login(p, rig.TargetName)
				expectGood(t, p.Do(0, scsi.Write(0, 1, false), 0, make([]byte, block)))
				own := <-sinks
				victim.Send(writeCommand(victim, len(stage(victim, secrets()))), nil)
				open := <-sinks

				at := verbs.Remote{Key: open.Key, Address: verbs.Address(open.Bytes)}
				switch whose {
				case "Stale":
					at = verbs.Remote{Key: own.Key, Address: verbs.Address(own.Bytes)}
				case "Local":
					at.Key = open.Region.RemoteKey()
				}
				aim(p.Conn.(*iserConn), at)
				p.ExpectClose()
				expectGood(t, victim.Finish(nil))
				rig.Same(t, "the victim's read", read(t, victim, transfer), secrets())
				victim.Conn.Close()
				s.expectEnd(t, p, string(verbs.RemoteAccess))
			})
		}
	}
}
