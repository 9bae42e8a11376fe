package test

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

// The tests in this file send what other initiators send, and check the answers against what their parsers accept.
// They stand in for the initiators that no test can run.

func TestFirmwareAndFreeBSDLogins(t *testing.T) {
	const common = "HeaderDigest=None DataDigest=None ErrorRecoveryLevel=0 MaxOutstandingR2T=1 "
	const ordered = "MaxConnections=1 DataPDUInOrder=Yes DataSequenceInOrder=Yes "
	server := serve(t, tcp, rig.Disks(rig.Memory(t, mib)))
	for name, offer := range map[string]string{
		"EDK2": common + ordered + "InitialR2T=No ImmediateData=Yes MaxRecvDataSegmentLength=65536 " +
			"MaxBurstLength=262144 FirstBurstLength=65536 DefaultTime2Wait=2 DefaultTime2Retain=20",
		"iPXE": common + ordered + "InitialR2T=Yes ImmediateData=No MaxRecvDataSegmentLength=8192 " +
			"MaxBurstLength=262144 FirstBurstLength=65536 DefaultTime2Wait=0 DefaultTime2Retain=0",
		"FreeBSD": common + "iSCSIProtocolLevel=2 InitialR2T=Yes ImmediateData=Yes MaxRecvDataSegmentLength=262144 " +
			"MaxBurstLength=1048576 FirstBurstLength=1048576 DefaultTime2Wait=0 DefaultTime2Retain=0",
		"short bursts": common + "MaxRecvDataSegmentLength=8192 FirstBurstLength=65536 MaxBurstLength=16384",
	} {
		t.Run(name, func(t *testing.T) {
			peer := rig.Connect(t, server.Address)
			response, keys := peer.Step(security, operational, fromAlice, "SessionType=Normal", toTarget, "AuthMethod=None")
			equal(t, "the first answer", fmt.Sprint(keys), "map[AuthMethod:None TargetPortalGroupTag:1]")
			equal(t, "the flags", response.Flags(), iscsi.StageFlags(security, operational))

			// EDK2 fails a login for a key that is missing and for one too many, and iPXE for any Reject.
			response, keys = peer.Step(operational, full, strings.Fields(offer)...)
			equal(t, "the flags", response.Flags(), iscsi.StageFlags(operational, full))
			var offered []string
			for item := range strings.FieldsSeq(offer) {
				key, _, _ := strings.Cut(item, "=")
				offered = append(offered, key)
				if slices.Contains([]string{iscsi.ValueReject, iscsi.ValueIrrelevant, iscsi.ValueNotUnderstood}, keys[key]) {
					t.Errorf("the answer to %s is %s", item, keys[key])
				}
			}
			slices.Sort(offered)
			equal(t, "the keys", fmt.Sprint(slices.Sorted(maps.Keys(keys))), fmt.Sprint(offered))
			if number(t, keys["FirstBurstLength"]) > number(t, keys["MaxBurstLength"]) {
				t.Errorf("the first burst is longer than any burst may be: %v", keys)
			}
			wantStatus(t, "a read", peer.Do(0, scsi.Read(0, 1), block, nil), scsi.StatusGood)
		})
	}
}

func number(t *testing.T, text string) int {
	t.Helper()
	n, err := strconv.Atoi(text)
	rig.Check(t, err)
	return n
}

// FreeBSD takes PDUs of the length that it has declared only if the target declares a length too.
func TestLongDiscoveryFitsFreeBSD(t *testing.T) {
	var config target.Config
	for i := range 200 {
		config.Targets = append(config.Targets, target.Target{Name: fmt.Sprint(rig.TargetName, i)})
	}
	peer := rig.Connect(t, serve(t, tcp, config).Address)
	keys := peer.Login(alice, "", "MaxRecvDataSegmentLength=262144")
	equal(t, "the target's limit", keys["MaxRecvDataSegmentLength"], "8192")
	sendTargets(peer)
	list := peer.Expect(iscsi.OpTextResponse) // Older releases cannot ask for a second PDU.
	equal(t, "targets in the first PDU", strings.Count(string(list.Data), "TargetName="), 200)
}

func TestAddressesHaveTheFormOfTheirMessage(t *testing.T) {
	for written, want := range map[string]string{
		"192.0.2.7":               "192.0.2.7:3260",
		"192.0.2.7:03261":         "192.0.2.7:3261",
		"Storage.example":         "Storage.example:3260",
		"2001:db8::7":             "[2001:db8::7]:3260",
		"[2001:db8::7]:3261":      "[2001:db8::7]:3261",
		"[fe80::7%eth0]:3261":     "[fe80::7]:3261",
		"[::ffff:192.0.2.7]:3261": "192.0.2.7:3261",
	} {
		server := rig.ServeStateless(t, target.Config{
			Portals: []target.Portal{{Address: "127.0.0.1:0", Advertise: written}},
			Targets: []target.Target{{Name: rig.TargetName, Redirect: written}},
		})
		response, keys := rig.Connect(t, server.Address).Step(security, operational, fromAlice, toTarget, "AuthMethod=None")
		equal(t, "the status", response.LoginStatus(), iscsi.LoginMovedTemporarily)
		equal(t, "the redirect to "+written, keys["TargetAddress"], want)

		// Without a port of its own, an advertised address has the portal's.
		want = strings.Replace(want, ":3260", ":"+portOf(server.Address), 1)
		equal(t, "the list", listTargets(t, server.Address), toTarget+"\nTargetAddress="+want+",1\n")
	}
}

// listTargets returns the answer to SendTargets, with a line for each key.
func listTargets(t *testing.T, address string) string {
	peer := rig.Connect(t, address)
	peer.Login(alice, "")
	sendTargets(peer)
	return strings.ReplaceAll(string(peer.Expect(iscsi.OpTextResponse).Data), "\x00", "\n")
}

// open-iscsi finds a discovered target by its exact name, and EDK2 sends names in lower case.
func TestNamesAreSentAsWritten(t *testing.T) {
	const name = "iqn.2026-01.test.Lab:Boot-VM1"
	address, dir := rig.FreeAddress(t), t.TempDir()
	identityUnder := func(written string) string {
		file := filepath.Join(dir, "target.toml")
		rig.Check(t, os.WriteFile(file, fmt.Appendf(nil,
			"version = 1\nstate_dir = %q\n[[portal]]\nlisten = %q\n[[target]]\nname = %q\n[[target.disk]]\nlun = 0\npath = \"memory:1M\"\n",
			dir, address, written), 0o600))
		process := rig.ServeProcess(t, "--config", file)
		defer process.Kill()
		wantText(t, listTargets(t, address), "TargetName="+written+"\n")
		wantText(t, process.URL(tcp), written)
		var identity []byte
		for _, sent := range []string{name, strings.ToLower(name)} {
			peer := rig.Connect(t, address)
			peer.Login(alice, sent)
			identity = append(identity, peer.Do(0, scsi.InquiryVPD(scsi.VPDDeviceIdentification, 255), 255, nil).Data...)
		}
		return string(identity)
	}
	equal(t, "the identity after a change of case", identityUnder(name), identityUnder(strings.ToLower(name)))
}
