package test

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

func needIPv6(t *testing.T) {
	listener, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		guest.Missing(t, "no IPv6 loopback address: "+err.Error())
	}
	listener.Close()
}

func discover(t *testing.T, url, name string) []initiator.Target {
	t.Helper()
	found, err := initiator.Discover(t.Context(), url, rig.Options(t, initiator.Options{InitiatorName: name}))
	rig.Check(t, err)
	return found
}

func TestAccessLists(t *testing.T) {
	needIPv6(t)
	v4, v6 := netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")
	config := target.Config{Portals: []target.Portal{{Address: "127.0.0.1:0"}, {Address: "[::1]:0"}}}
	for name, rules := range map[string][]target.Rule{
		"anybody":  {{}},
		"alice":    {{Initiator: alice}},
		"v4":       {{Network: v4}},
		"v6":       {{Network: v6}},
		"bob-v6":   {{Initiator: bob, Network: v6}},
		"far-away": {{Network: netip.MustParsePrefix("127.9.9.0/24")}},
	} {
		config.Targets = append(config.Targets, target.Target{
			Name: rig.TargetName + ":" + name, Access: rules, Disks: []target.Disk{{Name: name, Backend: rig.Memory(t, mib)}},
		})
	}
	server := rig.Serve(t, config)
	eachTCPTransport(t, func(t *testing.T, over transport) {
		for _, c := range []struct {
			who    string
			portal int
			want   string
		}{
			{alice, 0, "alice anybody v4"},
			{strings.ToUpper(alice), 0, "alice anybody v4"},
			{alice + "2", 0, "anybody v4"},
			{alice, 1, "alice anybody v6"},
			{bob, 0, "anybody v4"},
			{bob, 1, "anybody bob-v6 v6"},
		} {
			portal := over + "://" + server.Addrs()[c.portal].String()
			var listed, admitted []string
			for _, found := range discover(t, portal, c.who) {
				listed = append(listed, strings.TrimPrefix(found.Name, rig.TargetName+":"))
			}
			for _, each := range config.Targets {
				disk, err := initiator.Dial(t.Context(), portal+"/"+each.Name+"/0", rig.Options(t, initiator.Options{InitiatorName: c.who}))
				if err == nil {
					admitted = append(admitted, each.Disks[0].Name)
					rig.Check(t, disk.Close())
				} else {
					wantText(t, err.Error(), "not authorized")
				}
			}
			for what, names := range map[string][]string{"listed": listed, "admitted": admitted} {
				slices.Sort(names)
				equal(t, fmt.Sprintf("%s for %s at %s", what, c.who, portal), strings.Join(names, " "), c.want)
			}
		}
	})
}

func reportedLUNs(t *testing.T, peer *rig.Peer) string {
	t.Helper()
	reply := peer.Do(0, scsi.ReportLUNs(4096), 4096, nil)
	wantStatus(t, "REPORT LUNS", reply, scsi.StatusGood)
	var luns []uint16
	for address := range slices.Chunk(reply.Data[8:], 8) {
		lun, _ := scsi.DecodeLUN(binary.BigEndian.Uint64(address))
		luns = append(luns, lun)
	}
	return fmt.Sprint(luns)
}

func TestLUNMaps(t *testing.T) {
	first, second, hidden := rig.Memory(t, mib), rig.Memory(t, mib), rig.Memory(t, mib)
	config := rig.Disks(first, second, hidden)
	config.Targets[0].Access = []target.Rule{
		{Initiator: alice, LUNs: map[uint16]uint16{0: 1, 300: 0}},
		{Initiator: bob, LUNs: map[uint16]uint16{7: 1}},
		{},
	}
	server := rig.Serve(t, config)
	a, b, anybody := login(t, server, alice), login(t, server, bob), login(t, server, rig.InitiatorName)
	equal(t, "alice's LUNs", reportedLUNs(t, a), "[0 300]")
	equal(t, "bob's LUNs", reportedLUNs(t, b), "[7]")
	equal(t, "anybody's LUNs", reportedLUNs(t, anybody), "[0 1 2]")

	data := rig.Random(1, block)
	put(t, rig.Dial(t, server.URL(builtin, 300), initiator.Options{InitiatorName: alice}), data)
	rig.Same(t, "the disk behind alice's LUN 300", contents(t, first, 0, block), data)
	wantStatus(t, "alice's write", a.Do(0, scsi.Write(1, 1, false), 0, data), scsi.StatusGood)
	rig.Same(t, "bob's read", b.Do(7, scsi.Read(1, 1), block, nil).Data, data)

	for _, lun := range []uint16{0, 1, 2} {
		equal(t, "the sense of an unmapped LUN", b.Do(lun, scsi.Write(0, 1, false), 0, data).Sense.Code, scsi.CodeLUNNotSupported)
	}
	rig.Same(t, "the hidden disk", contents(t, hidden, 0, block), make([]byte, block))
	const noDeviceHere = 0x7f
	equal(t, "INQUIRY of the empty LUN 0", b.Do(0, scsi.Inquiry(36), 36, nil).Data[0], noDeviceHere)
	_, err := initiator.Dial(t.Context(), server.URL(tcp, 2), rig.Options(t, initiator.Options{InitiatorName: bob}))
	wantError(t, err, initiator.ErrNoLUN)

	manage(b, iscsi.ResetTargetWarm, 0, nil)
	b.Expect(iscsi.OpTaskResponse)
	equal(t, "unit attentions of a disk that the resetter cannot see", len(anybody.Attentions(2)), 0)
}

func TestIPv6(t *testing.T) {
	needIPv6(t)
	file := rig.File(t, 64*mib)
	process := rig.ServeProcess(t, "--listen", "[::1]:0", "--iqn", rig.TargetName, file)
	eachTCPTransport(t, func(t *testing.T, over transport) {
		wantText(t, process.URL(over), "://[::1]:")
		roundTrip(t, process.URL(over), file)
	})
	portal, _, _ := strings.Cut(process.URL(tcp), "/iqn")
	wantText(t, rig.Run(t, "iscsi-ls", "-s", portal), "Portal:[::1]:", "DIRECT_ACCESS")
}

func TestDiscoveryThroughAPortForward(t *testing.T) {
	needIPv6(t)
	const advertised = "storage.example:13260"
	config := target.Config{Portals: []target.Portal{{Address: "127.0.0.1:0", Advertise: advertised}, {Address: "[::1]:0", Advertise: "[2001:db8::7]:3260"}}}
	for i := range 300 {
		config.Targets = append(config.Targets, target.Target{
			Name:  fmt.Sprintf("%s:%03d:%s", rig.TargetName, i, strings.Repeat("x", 190)),
			Disks: []target.Disk{{Name: fmt.Sprint(i)}},
		})
	}
	server := rig.Serve(t, config)
	forward := rig.NewProxy(t, server.Address).Address
	eachTCPTransport(t, func(t *testing.T, over transport) {
		for _, address := range []string{forward, "localhost:" + portOf(forward), server.Addrs()[1].String()} {
			found := discover(t, over+"://"+address, alice)
			equal(t, "targets", len(found), 300)
			slices.SortFunc(found, func(a, b initiator.Target) int { return strings.Compare(a.Name, b.Name) })
			for i, each := range found {
				equal(t, "the name", each.Name, config.Targets[i].Name)
				wantText(t, fmt.Sprint(each.Portals), advertised, "[2001:db8::7]:3260")
			}
		}
	})

	peer := rig.Connect(t, forward)
	peer.Login(alice, "", "MaxRecvDataSegmentLength=512")
	sendTargets(peer)
	var list []byte
	for final := false; !final; {
		part := peer.Expect(iscsi.OpTextResponse)
		equal(t, "a part is too long", len(part.Data) > 512, false)
		list, final = append(list, part.Data...), part.Has(iscsi.Final)
		if !final {
			more := peer.Request(iscsi.OpText, iscsi.Final, false)
			more.Set(iscsi.TaskTag, part.Get(iscsi.TaskTag))
			more.Set(iscsi.TransferTag, part.Get(iscsi.TransferTag))
			peer.Send(more, nil)
		}
	}
	equal(t, "targets", strings.Count(string(list), "TargetName="), 300)
}

// A guest has no network, so it may listen on every address.
func TestGuestWildcardIsNeverAdvertised(t *testing.T) {
	addr, _ := guest.Inside(t)
	for _, over := range []transport{tcp, device} {
		for wildcard, host := range map[string]netip.Addr{"0.0.0.0": addr, "[::]": netip.MustParseAddr(os.Getenv("LAB_IP6"))} {
			port := portOf(freeAddress(t, device))
			rig.ServeProcess(t, "--listen", wildcard+":"+port, "--allow", netip.PrefixFrom(host, host.BitLen()).String(), "--transport", over, rig.File(t, mib))
			address := net.JoinHostPort(host.String(), port)
			found := discover(t, over+"://"+address, alice)
			equal(t, "targets", len(found), 1)
			wantText(t, fmt.Sprint(found[0].Portals), address)
			put(t, rig.Dial(t, over+"://"+address+"/"+found[0].Name+"/0", initiator.Options{}), rig.Random(1, 64*kib))
		}
	}
}
