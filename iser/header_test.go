package iser

import (
	"bytes"
	"encoding/hex"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/verbs"
)

func command(keys header, declared int, data string) []byte {
	message := make([]byte, headersSize)
	keys.put(message, new(iscsi.NewHeader(iscsi.OpCommand, iscsi.Final, 7)), declared)
	return append(message, data...)
}

func bothKeys() header {
	return header{write: verbs.Remote{Key: 0xa1, Address: 0xa2}, read: verbs.Remote{Key: 0xb1, Address: 0xb2}}
}

func TestHeaderOnTheWire(t *testing.T) {
	message := command(bothKeys(), 3, "abc")
	const want = "1c000000" + "000000a1" + "00000000000000a2" + "000000b1" + "00000000000000b2"
	if got := hex.EncodeToString(message[:headerSize]); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	for _, padding := range []string{"", "\x00"} {
		if keys, pdu, err := parse(append(message, padding...)); err != nil || keys != bothKeys() || string(pdu.Data) != "abc" {
			t.Errorf("got %+v, %q, %v", keys, pdu.Data, err)
		}
	}
	for n := range message {
		// With no data at all it is the command of libiscsi 1.19, which declares some all the same.
		if _, pdu, err := parse(bytes.Clone(message[:n])); (err == nil) != (n == headersSize) || len(pdu.Data) > 0 {
			t.Errorf("%d bytes: got %q, %v", n, pdu.Data, err)
		}
	}
}

func TestInvalidationIsOffered(t *testing.T) {
	for private, want := range map[string]bool{"": false, "\x00\x00\x00\x00": false, "\x80\x00\x00\x00": true, "\xc0\x00\x00\x00": false} {
		if got := offersInvalidation([]byte(private)); got != want {
			t.Errorf("%x: got %v", private, got)
		}
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(command(bothKeys(), 3, "abc"))
	f.Add(command(bothKeys(), 512, ""))
	f.Add(command(header{}, 1<<24-1, "x"))
	f.Fuzz(func(t *testing.T, message []byte) {
		keys, pdu, err := parse(bytes.Clone(message))
		if err != nil {
			return
		}
		if len(pdu.AHS) != pdu.AHSLength() || len(pdu.Data) != pdu.DataLength() {
			t.Fatalf("%d and %d bytes follow %x", len(pdu.AHS), len(pdu.Data), pdu.Header)
		}
		keys.put(message, pdu.Header, len(pdu.Data))
		again, same, err := parse(message)
		if err != nil || again.read.Key != keys.read.Key || again.write.Key != keys.write.Key || *same.Header != *pdu.Header {
			t.Fatalf("%+v came back as %+v, %v", keys, again, err)
		}
	})
}
