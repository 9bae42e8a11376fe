package misbehave

import (
	"crypto/md5"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

// authenticate passes the security stage: with CHAP if there is a user, and then with the further keys.
func authenticate(t *testing.T, p *rig.Peer, session string, user target.Credentials, further ...string) {
	const security, operational = iscsi.SecurityStage, iscsi.OperationalStage
	names := []string{"InitiatorName=" + rig.InitiatorName, session}
	if user.User == "" {
		p.Step(security, operational, append(names, "AuthMethod=None")...)
		return
	}
	p.Step(security, security, append(names, "AuthMethod=CHAP")...)
	_, keys := p.Step(security, security, "CHAP_A=5")
	id, err := strconv.Atoi(keys["CHAP_I"])
	rig.Check(t, err)
	challenge, err := hex.DecodeString(strings.TrimPrefix(keys["CHAP_C"], "0x"))
	rig.Check(t, err)
	proof := md5.Sum(append(append([]byte{byte(id)}, user.Secret...), challenge...))
	p.Step(security, operational, append(further, "CHAP_N="+user.User, fmt.Sprintf("CHAP_R=0x%x", proof))...)
}

// iSER has one buffer for all login replies, and the long one of mutual CHAP comes before a short one.
func TestLoginRepliesHoldNothingOfEarlierOnes(t *testing.T) {
	user := target.Credentials{User: "user", Secret: "the-users-secret"}
	mutual := target.Credentials{User: strings.Repeat("n", 255), Secret: "the-disks-secret"}
	for name, c := range map[string]struct {
		user, mutual target.Credentials
		further      []string
	}{
		"None":   {},
		"CHAP":   {user: user},
		"Mutual": {user, mutual, []string{"CHAP_I=7", fmt.Sprintf("CHAP_C=0x%x", rig.Random(1, 16))}},
	} {
		t.Run(name, func(t *testing.T) {
			config := rig.Disks(rig.Memory(t, diskSize))
			config.DiscoveryCHAP, config.DiscoveryMutualCHAP = c.user, c.mutual
			config.Targets[0].Access = []target.Rule{{CHAP: c.user, MutualCHAP: c.mutual}}
			s := rig.ServeStateless(t, config)
			for _, transport := range transports() {
				for _, session := range []string{"SessionType=Discovery", "TargetName=" + rig.TargetName} {
					p := connect(t, transport, s.Address)
					authenticate(t, p, session, c.user, c.further...)
					reply, _ := p.Step(iscsi.OperationalStage, iscsi.FullFeature, "RDMAExtensions=Yes")
					text := string(reply.Data)
					if reply.LoginStatus() != iscsi.LoginOK || !reply.Has(iscsi.Transit) ||
						strings.Contains(text, "CHAP") || strings.Contains(text, "AuthMethod") || strings.Contains(text, "nnn") {
						t.Errorf("%s, %s: %v, %q", transport, session, reply.LoginStatus(), text)
					}
				}
			}
		})
	}
}
