package test

import (
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha3"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"strconv"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

var (
	userSecret   = target.Credentials{User: "user", Secret: "the-users-secret"}
	targetSecret = target.Credentials{User: "disk", Secret: "the-disks-secret"}
)

// serveWithCHAP asks for the same credentials in discovery and in normal sessions.
func serveWithCHAP(t *testing.T, over transport, chap, mutual target.Credentials) *rig.Server {
	config := rig.Disks(rig.Memory(t, mib))
	config.DiscoveryCHAP, config.DiscoveryMutualCHAP = chap, mutual
	config.Targets[0].Access = []target.Rule{{CHAP: chap, MutualCHAP: mutual}}
	return serve(t, over, config)
}

func TestLoginTable(t *testing.T) {
	type pair struct{ chap, mutual target.Credentials }
	none, oneWay, mutual := pair{}, pair{chap: userSecret}, pair{userSecret, targetSecret}
	// A long name makes a login response longer than the smallest receive of any iSER initiator.
	long := pair{userSecret, target.Credentials{User: strings.Repeat("n", 255), Secret: targetSecret.Secret}}
	wrong := func(c target.Credentials) target.Credentials {
		return target.Credentials{User: c.User, Secret: "a-mistaken-secret"}
	}
	const (
		admitted = "admitted"
		refused  = "refused by the target"
		doubted  = "given up by the initiator"
	)
	table := []struct {
		name              string
		target, initiator pair
		query, want       string
	}{
		{"none", none, none, "", admitted},
		{"credentials that nobody asks for", none, oneWay, "", admitted},
		{"mutual with a target that has no CHAP", none, mutual, "", doubted},
		{"CHAP", oneWay, oneWay, "", admitted},
		{"no credentials", oneWay, none, "", refused},
		{"wrong secret", oneWay, pair{chap: wrong(userSecret)}, "", refused},
		{"wrong user", oneWay, pair{chap: target.Credentials{User: "other", Secret: userSecret.Secret}}, "", refused},
		{"mutual with a target that has no secret", oneWay, mutual, "", refused},
		{"mutual", mutual, mutual, "", admitted},
		{"mutual with MD5", mutual, mutual, "?auth=md5", admitted},
		{"mutual with SHA-1", mutual, mutual, "?auth=sha1", admitted},
		{"mutual with SHA-256", mutual, mutual, "?auth=sha-256", admitted},
		{"mutual with SHA3-256", mutual, mutual, "?auth=sha3-256", admitted},
		{"mutual with a long response", long, long, "?auth=sha-256", admitted},
		{"mutual left out by the initiator", mutual, oneWay, "", admitted},
		{"wrong secret of the target's", mutual, pair{userSecret, wrong(targetSecret)}, "", doubted},
	}
	eachTransport(t, func(t *testing.T, over transport) {
		for _, row := range table {
			t.Run(row.name, func(t *testing.T) {
				server := serveWithCHAP(t, over, row.target.chap, row.target.mutual)
				logger, log := rig.Logger(t, "initiator")
				options := rig.Options(t, initiator.Options{CHAP: row.initiator.chap, TargetCHAP: row.initiator.mutual, Logger: logger})
				judge := func(kind string, err error) {
					got := admitted
					if failure := new(initiator.LoginError); errors.As(err, &failure) && failure.Status == iscsi.LoginAuthFailed {
						got = refused
					} else if err != nil {
						got = doubted
						wantError(t, err, initiator.ErrAuthentication)
					}
					equal(t, fmt.Sprintf("%s (%v)", kind, err), got, row.want)
					if said := fmt.Sprint(err, log, server.Log); strings.Contains(said, "s-secret") || strings.Contains(said, "n-secret") {
						t.Fatalf("a secret shows in:\n%s", said)
					}
				}

				found, err := initiator.Discover(t.Context(), over+"://"+server.Address+row.query, options)
				judge("discovery", err)
				if err == nil {
					equal(t, "the target", found[0].Name, rig.TargetName)
				}
				disk, err := initiator.Dial(t.Context(), server.URL(over, 0)+row.query, options)
				judge("a normal session", err)
				if err == nil {
					put(t, disk, rig.Random(1, 64*kib))
					rig.Check(t, disk.Close())
				}
				awaitReleased(t, server)
			})
		}
	})
}

// proof is CHAP's response, worked out apart from the product's.
func proof(algorithm, identifier, secret, challenge string) string {
	h := map[string]func() hash.Hash{
		"5": md5.New, "6": sha1.New, "7": sha256.New, "8": func() hash.Hash { return sha3.New256() },
	}[algorithm]()
	id, _ := strconv.Atoi(identifier)
	value, _ := hex.DecodeString(strings.TrimPrefix(challenge, "0x"))
	h.Write(append(append([]byte{byte(id)}, secret...), value...))
	return fmt.Sprintf("0x%x", h.Sum(nil))
}

const (
	security    = iscsi.SecurityStage
	operational = iscsi.OperationalStage
	full        = iscsi.FullFeature

	fromAlice = "InitiatorName=" + alice
	toTarget  = "TargetName=" + rig.TargetName
)

// challenged takes a login as far as the target's challenge, and returns that and the right answer.
func challenged(t *testing.T, peer *rig.Peer, session, algorithms string) (challenge map[string]string, answer []string) {
	t.Helper()
	_, keys := peer.Step(security, security, fromAlice, session, "AuthMethod=None,CHAP")
	equal(t, "the method", keys["AuthMethod"], "CHAP")
	_, keys = peer.Step(security, security, "CHAP_A="+algorithms)
	return keys, []string{"CHAP_N=" + userSecret.User, "CHAP_R=" + proof(keys["CHAP_A"], keys["CHAP_I"], userSecret.Secret, keys["CHAP_C"])}
}

func TestCHAPOnTheWire(t *testing.T) {
	server := serveWithCHAP(t, tcp, userSecret, targetSecret)
	seen := make(map[string]bool)
	for offer, want := range map[string]string{"8,7,6,5": "8", "7": "7", "6": "6", "5": "5", "99,5": "5"} {
		peer := rig.Connect(t, server.Address)
		challenge, answer := challenged(t, peer, toTarget, offer)
		equal(t, "the algorithm for "+offer, challenge["CHAP_A"], want)
		equal(t, "a challenge is used again", seen[challenge["CHAP_C"]], false)
		seen[challenge["CHAP_C"]] = true

		ours := fmt.Sprintf("0x%x", rig.Random(1, 1024))
		response, keys := peer.Step(security, operational, append(answer, "CHAP_I=200", "CHAP_C="+ours)...)
		equal(t, "the status", response.LoginStatus(), iscsi.LoginOK)
		equal(t, "the target's name", keys["CHAP_N"], targetSecret.User)
		equal(t, "the target's proof", keys["CHAP_R"], proof(want, "200", targetSecret.Secret, ours))

		_, keys = peer.Step(operational, full, "MaxBurstLength=65536")
		if reply := fmt.Sprint(keys); strings.Contains(reply, "CHAP") || strings.Contains(reply, "AuthMethod") {
			t.Fatalf("the operational reply has keys of the security stage: %s", reply)
		}
		peer.Attentions(0)
		wantStatus(t, "a read", peer.Do(0, scsi.Read(0, 1), block, nil), scsi.StatusGood)
	}
}

func TestNoWayRoundTheSecurityStage(t *testing.T) {
	server := serveWithCHAP(t, tcp, userSecret, targetSecret)
	// request sends a login request and waits for no answer.
	request := func(p *rig.Peer, current, next iscsi.Stage, items ...string) {
		h := p.Request(iscsi.OpLogin, iscsi.StageFlags(current, next), true)
		h.Set(iscsi.TaskTag, 0)
		*h.ISID() = p.ISID
		p.Send(h, []byte(strings.Join(append(items, ""), "\x00")))
	}
	attempts := map[string]func(t *testing.T, p *rig.Peer, session string){
		"no login at all": func(*testing.T, *rig.Peer, string) {},
		"starting in the operational stage": func(_ *testing.T, p *rig.Peer, session string) {
			request(p, operational, full, fromAlice, session)
		},
		"starting in the full feature phase": func(_ *testing.T, p *rig.Peer, session string) {
			request(p, full, full, fromAlice, session)
		},
		"no method": func(_ *testing.T, p *rig.Peer, session string) { request(p, security, full, fromAlice, session) },
		"the method None": func(_ *testing.T, p *rig.Peer, session string) {
			request(p, security, full, fromAlice, session, "AuthMethod=None")
		},
		"leaving once CHAP is agreed": func(_ *testing.T, p *rig.Peer, session string) {
			request(p, security, full, fromAlice, session, "AuthMethod=CHAP")
			request(p, security, full)
		},
		"changing to None": func(_ *testing.T, p *rig.Peer, session string) {
			request(p, security, security, fromAlice, session, "AuthMethod=CHAP,None")
			request(p, security, full, "AuthMethod=None")
		},
		"an unknown algorithm": func(_ *testing.T, p *rig.Peer, session string) {
			request(p, security, security, fromAlice, session, "AuthMethod=CHAP")
			request(p, security, full, "CHAP_A=99")
		},
		"an answer before the challenge": func(_ *testing.T, p *rig.Peer, session string) {
			request(p, security, full, fromAlice, session, "AuthMethod=CHAP", "CHAP_N=user", "CHAP_R="+proof("5", "0", userSecret.Secret, ""))
		},
		"leaving the challenge unanswered": func(t *testing.T, p *rig.Peer, session string) {
			challenged(t, p, session, "5")
			request(p, security, full)
		},
		"claiming to be in the next stage": func(t *testing.T, p *rig.Peer, session string) {
			challenged(t, p, session, "5")
			request(p, operational, full)
		},
		"an empty answer": func(t *testing.T, p *rig.Peer, session string) {
			_, answer := challenged(t, p, session, "5")
			request(p, security, full, answer[0], "CHAP_R=")
		},
		"half an answer": func(t *testing.T, p *rig.Peer, session string) {
			_, answer := challenged(t, p, session, "5")
			request(p, security, full, answer[0], answer[1][:len(answer[1])-16])
		},
		"a second try": func(t *testing.T, p *rig.Peer, session string) {
			_, answer := challenged(t, p, session, "5")
			request(p, security, security, answer[0], "CHAP_R=0x00")
			request(p, security, full, answer...)
		},
		"the answer of another login": func(t *testing.T, p *rig.Peer, session string) {
			_, answer := challenged(t, rig.Connect(t, server.Address), session, "5")
			challenged(t, p, session, "5")
			request(p, security, full, answer...)
		},
		"a challenge without an answer": func(t *testing.T, p *rig.Peer, session string) {
			challenged(t, p, session, "5")
			request(p, security, full, "CHAP_I=1", "CHAP_C=0x0102030405060708090a0b0c0d0e0f10")
		},
		"a reflected challenge": func(t *testing.T, p *rig.Peer, session string) {
			challenge, answer := challenged(t, p, session, "5")
			request(p, security, full, append(answer, "CHAP_I="+challenge["CHAP_I"], "CHAP_C="+challenge["CHAP_C"])...)
		},
	}
	for name, attempt := range attempts {
		for kind, session := range map[string]string{"normal": toTarget, "discovery": "SessionType=Discovery"} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				peer := rig.Connect(t, server.Address)
				attempt(t, peer, session)
				if kind == "normal" {
					peer.Send(peer.Command(0, scsi.Inquiry(36), iscsi.Reads, 36), nil)
				} else {
					sendTargets(peer)
				}
				for _, pdu := range peer.ExpectClose() {
					admitted := pdu.LoginStatus() == iscsi.LoginOK && pdu.Has(iscsi.Transit)
					if pdu.Opcode() != iscsi.OpLoginResponse || admitted || strings.Contains(string(pdu.Data), "CHAP_R") {
						t.Fatalf("the target sent %x %q", pdu.Header[:], pdu.Data)
					}
				}
			})
		}
	}
}

func sendTargets(peer *rig.Peer) {
	h := peer.Request(iscsi.OpText, iscsi.Final, false)
	h.Set(iscsi.TransferTag, iscsi.NoTag)
	peer.Send(h, []byte("SendTargets=All\x00"))
}

// Discovery may be open while disks are not.
func TestLoginCannotChangeItsMind(t *testing.T) {
	config := rig.Disks(rig.Memory(t, mib))
	config.Targets[0].Access = []target.Rule{{Initiator: bob}, {CHAP: userSecret}}
	server := serve(t, tcp, config)

	peer := rig.Connect(t, server.Address)
	peer.Step(security, operational, fromAlice, "SessionType=Discovery", "AuthMethod=None")
	response, _ := peer.Step(operational, full, "SessionType=Normal", toTarget)
	equal(t, "discovery turned into a normal session", response.LoginStatus(), iscsi.LoginInitiatorError)

	peer = rig.Connect(t, server.Address)
	peer.Step(security, operational, "InitiatorName="+bob, toTarget, "AuthMethod=None")
	response, _ = peer.Step(operational, full, fromAlice)
	equal(t, "a second name", response.LoginStatus(), iscsi.LoginInitiatorError)

	peer = rig.Connect(t, server.Address)
	peer.Login(alice, "", toTarget)
	peer.Send(peer.Command(0, scsi.Inquiry(36), iscsi.Reads, 36), nil)
	if pdu, open := peer.Next(); open {
		equal(t, "the answer to a command in discovery", pdu.Opcode(), iscsi.OpReject)
	}
}
