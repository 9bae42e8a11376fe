package initiator_test

import (
	"crypto/md5"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

var (
	alice = initiator.Credentials{User: "alice", Secret: "hunter2/with@odd?marks"}
	bob   = initiator.Credentials{User: "bob", Secret: "hunter2 of the target"}
)

func dialError(t *testing.T, url string, options initiator.Options) error {
	t.Helper()
	disk, err := initiator.Dial(t.Context(), url, options)
	if err == nil {
		return disk.Close()
	}
	if strings.Contains(err.Error(), "hunter2") {
		t.Errorf("a secret is in %q", err)
	}
	return err
}

func TestCHAP(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		config := oneDisk(target.Disk{Backend: memory(t)})
		config.Targets[0].Access = []target.Rule{{CHAP: alice, MutualCHAP: bob}}
		config.DiscoveryCHAP, config.DiscoveryMutualCHAP = alice, bob
		url := serve(t, config).url(scheme)
		withUser := strings.Replace(url, "://", "://alice@", 1)

		for _, hash := range []string{"", "?auth=md5", "?auth=sha1", "?auth=sha-256", "?auth=sha3-256"} {
			check(t, dialError(t, strings.Replace(url, "://", "://alice%"+alice.Secret+"@", 1)+hash, initiator.Options{}))
			check(t, dialError(t, url+hash, initiator.Options{CHAP: alice, TargetCHAP: bob}))
		}
		_, err := initiator.Discover(t.Context(), url, initiator.Options{CHAP: alice, TargetCHAP: bob})
		check(t, err)

		for mention, options := range map[string]initiator.Options{
			"give a user":     {},
			"check the CHAP":  {CHAP: initiator.Credentials{User: "alice", Secret: "hunter2"}},
			"target_password": {CHAP: alice, TargetCHAP: initiator.Credentials{User: "bob", Secret: "hunter2"}},
		} {
			wantError(t, dialError(t, url, options), initiator.ErrAuthentication, mention)
			_, err := initiator.Discover(t.Context(), url, options)
			wantError(t, err, initiator.ErrAuthentication, mention)
		}

		wantError(t, dialError(t, withUser, initiator.Options{}), nil, "both a user name and a secret")
		t.Setenv("LIBISCSI_CHAP_PASSWORD", alice.Secret)
		check(t, dialError(t, withUser, initiator.Options{}))
		t.Setenv("LIBISCSI_CHAP_USERNAME", "mallory")
		wantError(t, dialError(t, withUser, initiator.Options{}), nil, "both a user name and a secret")
	})
}

func TestTargetCannotSkipMutualCHAP(t *testing.T) {
	wantError(t, dialError(t, newMock(t, nil).url(), initiator.Options{CHAP: alice, TargetCHAP: bob}), initiator.ErrAuthentication, "skipped")
}

func TestLongChallengeOverSeveralPDUs(t *testing.T) {
	challenge := random(5, 1024)
	proof := md5.Sum(slices.Concat([]byte{9}, []byte(alice.Secret), challenge))
	for _, encoded := range []string{"0x" + hex.EncodeToString(challenge), "0b" + base64.StdEncoding.EncodeToString(challenge)} {
		m, seen := newMock(t, nil), map[string]string{}
		text := iscsi.Text{pair("CHAP_A", "5"), pair("CHAP_I", "9"), pair("CHAP_C", encoded)}.Bytes()
		m.onPDU(func(c *mockConn, pdu iscsi.PDU) bool {
			if pdu.Opcode() != iscsi.OpLogin {
				return false
			}
			keys, _ := iscsi.ParseText(pdu.Data)
			for _, p := range keys {
				if seen[p.Key] != "" {
					t.Errorf("%s was sent twice", p.Key)
				}
				seen[p.Key] = p.Value
			}
			switch stage, _ := pdu.Stages(); {
			case stage != iscsi.SecurityStage:
				return false
			case seen["CHAP_R"] != "":
				c.loginReply(pdu, pdu.Flags())
			case len(keys) == 0:
				c.send(iscsi.NewHeader(iscsi.OpLoginResponse, 0, pdu.Get(iscsi.TaskTag)), text[700:])
			case seen["CHAP_A"] != "":
				c.send(iscsi.NewHeader(iscsi.OpLoginResponse, iscsi.Continue, pdu.Get(iscsi.TaskTag)), text[:700])
			default:
				c.loginReply(pdu, 0, pair("AuthMethod", "CHAP"))
			}
			return true
		})
		check(t, dialError(t, m.url(), initiator.Options{CHAP: alice}))
		m.change(func() {
			if seen["CHAP_R"] != "0x"+hex.EncodeToString(proof[:]) || seen["CHAP_A"] != "8,6,5,7" {
				t.Errorf("the login said %v", seen)
			}
		})
	}
}

func TestRedirects(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		front := serveMemory(t)
		front.config.Targets = []target.Target{{Name: targetName, Disks: front.config.Targets[0].Disks, Redirect: front.address()}}
		_, err := front.Reload(front.config)
		check(t, err)
		wantError(t, dialError(t, front.url(scheme), initiator.Options{}), nil, "loop")

		backing := memory(t)
		front.config.Targets = slices.Clone(front.config.Targets)
		front.config.Targets[0].Redirect = serve(t, oneDisk(target.Disk{Backend: backing})).address()
		_, err = front.Reload(front.config)
		check(t, err)
		check(t, write(dial(t, front.url(scheme), initiator.Options{}), []byte("moved"), 0))
		wantBytes(t, backing, []byte("moved"), 0)
	})
}

func TestDiscoveryOverSeveralPDUs(t *testing.T) {
	var config target.Config
	for i := range 300 {
		config.Targets = append(config.Targets, target.Target{Name: fmt.Sprintf("%s%0200d", targetName, i)})
	}
	s := serve(t, config)
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		found, err := initiator.Discover(t.Context(), string(scheme)+"://"+strings.Replace(s.address(), "127.0.0.1", "localhost", 1), initiator.Options{})
		check(t, err)
		if len(found) != len(config.Targets) {
			t.Fatalf("found %d targets", len(found))
		}
		for i, got := range found {
			if got.Name != config.Targets[i].Name || !slices.Equal(got.Portals, []initiator.Portal{{Address: s.address(), GroupTag: 1}}) {
				t.Fatalf("target %d is %+v", i, got)
			}
		}
	})
}

func TestEachMistakeHasItsMessage(t *testing.T) {
	config := oneDisk(target.Disk{LUN: 7, Backend: memory(t)})
	config.Targets[0].Disks = append(config.Targets[0].Disks, target.Disk{LUN: 8})
	s, gone := serve(t, config), serveMemory(t)
	check(t, gone.Close())
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		portal := string(scheme) + "://" + s.address()
		wantError(t, dialError(t, gone.url(scheme), initiator.Options{}), initiator.ErrRefused, "is running")
		wantError(t, dialError(t, portal+"/iqn.wrong/7", initiator.Options{}), initiator.ErrNoTarget, "discover "+portal)
		wantError(t, dialError(t, portal+"/"+targetName+"/0", initiator.Options{}), initiator.ErrNoLUN, ": 7, 8")
		wantError(t, dialError(t, portal+"/"+targetName+"/8", initiator.Options{}), nil, "not ready")
		wantError(t, dialError(t, portal+"/"+targetName, initiator.Options{}), nil, "names no disk")
	})

	silent := newMock(t, nil)
	silent.onPDU(func(*mockConn, iscsi.PDU) bool { return true })
	hurried := initiator.Options{LoginTimeout: 300 * time.Millisecond}
	wantError(t, dialError(t, silent.url(), hurried), initiator.ErrTimeout, "no answer")
	wantError(t, dialError(t, strings.Replace(silent.url(), "iscsi", "iser+tcp", 1), hurried), initiator.ErrTCPOnly, "use iscsi://")

	// Where there is no way to do RDMA, the TCP portal at the same address must not be used.
	if _, want := ibv.New(ibv.Options{}); errors.Is(want, ibv.ErrNotBuilt) || errors.Is(want, verbs.ErrNoDevice) {
		wantError(t, dialError(t, s.url(initiator.ISER), initiator.Options{}), nil, want.Error())
	}
}
