package iscsi

import (
	"slices"
	"strings"
	"testing"
)

// text reads items that spaces separate.
func text(t testing.TB, items string) Text {
	parsed, err := ParseText([]byte(strings.ReplaceAll(items, " ", "\x00")))
	if err != nil {
		t.Fatal(err)
	}
	return parsed
}

func TestAnswers(t *testing.T) {
	for offer, want := range map[string]string{
		"HeaderDigest=CRC32C,None DataDigest=CRC32C,None":   "HeaderDigest=CRC32C DataDigest=None",
		"HeaderDigest=None,CRC32C DataDigest=CRC32C":        "HeaderDigest=None DataDigest=Reject",
		"InitialR2T=No ImmediateData=No RDMAExtensions=Yes": "InitialR2T=Yes ImmediateData=No RDMAExtensions=No",
		"MaxBurstLength=16776192 FirstBurstLength=0x200":    "MaxBurstLength=1048576 FirstBurstLength=512",
		"MaxBurstLength=511 FirstBurstLength=-1":            "MaxBurstLength=Reject FirstBurstLength=Reject",
		"DefaultTime2Wait=5 ErrorRecoveryLevel=2":           "DefaultTime2Wait=5 ErrorRecoveryLevel=0",
		"X-com.example.key=1 IFMarkInt=1~9 X-b=Reject":      "X-com.example.key=NotUnderstood IFMarkInt=Reject",
		"MaxRecvDataSegmentLength=512 InitiatorAlias=a":     "",
	} {
		wishes := BaseWishes()
		wishes[HeaderDigest] = Yes
		var got Text
		if err := NewNegotiation(wishes).Receive(text(t, offer), &got); err != nil || !slices.Equal(got, text(t, want)) {
			t.Errorf("%s: got %v, %v; want %s", offer, got, err, want)
		}
	}
}

func TestBadKeysEndTheLogin(t *testing.T) {
	for _, reply := range []string{"InitialR2T=Yes InitialR2T=Yes", "MaxRecvDataSegmentLength=0", "HeaderDigest=CRC32C", "MaxBurstLength=x"} {
		n := NewNegotiation(BaseWishes())
		n.Offer(new(Text), HeaderDigest, MaxBurstLength)
		if n.Receive(text(t, reply), new(Text)) == nil {
			t.Errorf("%s was accepted", reply)
		}
	}
	for _, data := range []string{"secret", "=secret", strings.Repeat("k", 64) + "=secret"} {
		if _, err := ParseText([]byte(data)); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: got %v, want an error that quotes nothing", data, err)
		}
	}
}

func TestRenegotiate(t *testing.T) {
	p := LoginParams()
	var got Text
	p.Renegotiate(text(t, "MaxRecvDataSegmentLength=1024 InitialR2T=No X-a=1"), &got)
	if p.MaxSend != 1024 || !p.InitialR2T || !slices.Equal(got, text(t, "InitialR2T=Reject X-a=NotUnderstood")) {
		t.Errorf("got %+v and the answers %v", p, got)
	}
}

func TestNames(t *testing.T) {
	for name, want := range map[string]struct{ works, standard bool }{
		"IQN.2026-01.com.Example:disk-1": {true, true},
		"eui.0123456789ABCDEF":           {true, true},
		"iqn.2006-22.com.example":        {true, false},
		"iqn.2026-01.a:b c":              {},
		"iqn.2026-01.a:\x1b[2J":          {},
		strings.Repeat("a", 224):         {},
		"":                               {},
	} {
		if err := CheckName(name); (err == nil) != want.works || IsStandardName(name) != want.standard {
			t.Errorf("%q: got %v, want %+v", name, err, want)
		}
	}
}

// FuzzKeys checks that no text, as an offer or as an answer, negotiates a value beyond this side's bounds.
func FuzzKeys(f *testing.F) {
	f.Add(text(f, "HeaderDigest=CRC32C,None MaxBurstLength=0xffffff FirstBurstLength=512 X-a=b").Bytes(), false)
	f.Add(text(f, "RDMAExtensions=Yes TargetRecvDataSegmentLength=262144 InitialR2T=No MaxRecvDataSegmentLength=512").Bytes(), true)
	f.Fuzz(func(t *testing.T, data []byte, offered bool) {
		from, err := ParseText(data)
		if err != nil {
			return
		}
		if again, err := ParseText(from.Bytes()); err != nil || !slices.Equal(again, from) {
			t.Fatalf("%q came back as %q, %v", from, again, err)
		}
		wishes := BaseWishes()
		wishes[RDMAExtensions] = Yes
		n := NewNegotiation(wishes)
		for key := range keyCount {
			if offered {
				n.Offer(new(Text), key)
			}
		}
		if n.Receive(from, new(Text)) != nil {
			return
		}
		p := n.Params(!offered)
		p.Renegotiate(from, new(Text))
		if p.HeaderDigest || p.DataDigest || !p.InitialR2T || p.MaxBurst > wishes[MaxBurstLength] || p.FirstBurst > p.MaxBurst ||
			p.MaxReceive > LoginSegment || min(p.FirstBurst, p.MaxSend, p.MaxReceive) < 512 {
			t.Fatalf("settled on %+v", p)
		}
	})
}
