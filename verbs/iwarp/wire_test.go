package iwarp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/socket/sockettest"
	"github.com/goiser/goiser/verbs"
)

const (
	linuxRequest     = requestKey + "\x10\x02\x00\x08" + "\x00\x80\x00\x01" + "\x80\x00\x00\x00"
	revisionOne      = requestKey + "\x40\x01\x00\x02" + "hi"
	peerToPeerByRead = requestKey + "\x10\x02\x00\x04" + "\x80\x00\x40\x00"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestMPAReplies(t *testing.T) {
	listener, err := New(Options{}).Listen(netip.AddrPortFrom(loopback(), 0))
	must(t, err)
	defer listener.Close()
	for _, c := range []struct{ request, reply string }{
		{linuxRequest, "\x10\x02\x00\x04" + "\x00\x00\x00\x80"},
		{revisionOne, "\x40\x01\x00\x00"},
		{peerToPeerByRead, "\x10\x02\x00\x04" + "\x80\x01\x40\x00"},
		{requestKey + "\x80\x01\x00\x00", "\x20\x01\x00\x00"}, // Markers.
		{requestKey + "\x00\x03\x00\x00", "\x20\x02\x00\x00"},
	} {
		conn, err := net.Dial("tcp", listener.Addr().String())
		must(t, err)
		defer conn.Close()
		_, err = io.WriteString(conn, c.request)
		must(t, err)
		if c.reply[0]&flagReject == 0 {
			e, err := listener.Accept()
			must(t, err)
			domain, _ := e.Device().NewDomain()
			_, err = e.NewQueuePair(domain, verbs.QueueConfig{})
			must(t, errors.Join(err, e.Establish(t.Context(), verbs.Offer{ReadsOut: 128}), e.Close()))
		}
		if got, err := io.ReadAll(conn); string(got) != replyKey+c.reply {
			t.Errorf("%q got %q, %v; want %q", c.request, got, err, c.reply)
		}
	}
}

func FuzzMPA(f *testing.F) {
	for _, seed := range []string{linuxRequest, revisionOne, peerToPeerByRead, requestKey + "\x30\x02\x00\x00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input string) {
		reader := strings.NewReader(input)
		got, err := readFrame(reader, requestKey)
		if err != nil {
			return
		}
		wire := got.encode(requestKey)
		again, err := readFrame(bytes.NewReader(wire), requestKey)
		if len(wire) != len(input)-reader.Len() || err != nil || !reflect.DeepEqual(got, again) {
			t.Fatalf("%+v came back as %+v, %v", got, again, err)
		}
	})
}

// The memory of a queue pair under test, in parts of partSize. The peer may write to the first
// three, and read the fourth. The rest, and the gaps between them, are secret.
const (
	partSize = 64
	secret   = 0xee

	inboxAt, writableAt, sinkAt, readableAt = 1 * partSize, 3 * partSize, 5 * partSize, 7 * partSize

	writableKey, sinkKey, readableKey = windowBit | 0x001, windowBit | 0x101, windowBit | 0x201
)

// relocate makes a stream fit the address of the memory: in it, this stands for the start.
const relocate = "\xaa\xaa\xaa\xaa\xaa\xaa"

// feed gives a queue pair the stream in pieces. It returns what the queue pair sent, and how it ended.
func feed(t *testing.T, crc bool, stream []byte, piece int) (sent []byte, end error) {
	backing := bytes.Repeat([]byte{secret}, 1<<16+9*partSize)
	memory := backing[-verbs.Address(backing)%(1<<16):][:9*partSize]
	stream = bytes.ReplaceAll(stream, []byte(relocate), binary.BigEndian.AppendUint64(nil, verbs.Address(memory))[:len(relocate)])
	part := func(at int) []byte { return memory[at:][:partSize] }
	clear(part(readableAt))

	d := &domain{device: &New(Options{}).device}
	region, err := d.Register(memory, verbs.LocalWrite|verbs.BindWindows)
	must(t, err)
	q, err := newQueuePair(d, verbs.QueueConfig{Sends: 4, Receives: 2, Prepared: 4})
	must(t, err)
	conn, peer := sockettest.Pair(t)
	must(t, q.start(conn, terms{crc: crc, readsIn: 2, readsOut: 1}))
	bind := func(at int, access verbs.Access) verbs.Request {
		w, err := q.NewWindow()
		must(t, err)
		return &verbs.Bind{Window: w, Region: region, Bytes: part(at), Access: access, Key: w.InitialKey().Next()}
	}
	chain, err := q.Prepare(bind(writableAt, verbs.RemoteWrite), bind(sinkAt, verbs.RemoteWrite), bind(readableAt, verbs.RemoteRead),
		&verbs.Read{To: verbs.Span{Bytes: part(sinkAt), Key: sinkKey}})
	must(t, err)
	inbox := verbs.Receive{To: verbs.Span{Bytes: part(inboxAt), Key: region.LocalKey()}}
	must(t, q.Post([]verbs.Receive{inbox, inbox}, []verbs.Chain{chain}))

	for end == nil {
		n := min(piece, len(stream))
		peer.Lend(stream[:n])
		if n == 0 {
			_ = unix.Shutdown(peer.FD(), unix.SHUT_WR)
		}
		stream = stream[n:]
		must(t, peer.Flush())
		_, end = q.Poll()
	}
	for len(peer.Peek()) < int(conn.Sent()) {
		_, err := peer.Fill()
		must(t, err)
	}
	for _, at := range []int{inboxAt, writableAt, sinkAt} {
		copy(part(at), bytes.Repeat([]byte{secret}, partSize))
	}
	if slices.Max(part(readableAt)) != 0 || bytes.Count(memory, []byte{secret}) != len(memory)-partSize {
		t.Fatalf("the peer wrote where it may not: %x", memory)
	}
	return peer.Peek(), end
}

func segment(h header, payload string) []byte {
	wire := make([]byte, h.op.headerSize())
	h.encode(wire, len(payload))
	return slices.Concat(wire, []byte(payload), make([]byte, trailerSize(len(payload))))
}

func address(at int) uint64 { return binary.BigEndian.Uint64([]byte(relocate+"\x00\x00")) + uint64(at) }

func askToRead(key verbs.Key, at int, size uint32) []byte {
	payload := make([]byte, readRequestSize)
	readRequest{source: verbs.Remote{Key: key, Address: address(at)}, size: size}.encode(payload)
	return segment(header{op: opReadRequest, last: true, queue: readQueue, number: 1}, string(payload))
}

// streams maps each cause of a Terminate to a stream that must provoke it.
func streams() map[fault][]byte {
	write := segment(header{op: opWrite, last: true, key: writableKey, offset: address(writableAt)}, "written")
	invalidate := segment(header{op: opSendInvalidate, last: true, key: writableKey, number: 1}, "sent")
	send := func(number uint32) []byte { return segment(header{op: opSend, last: true, number: number}, "sent") }
	return map[fault][]byte{
		noFault: slices.Concat(write, invalidate, askToRead(readableKey, readableAt, partSize),
			segment(header{op: opReadResponse, last: true, key: sinkKey, offset: address(sinkAt)}, strings.Repeat("r", partSize))),
		taggedKey:            slices.Concat(invalidate, write),
		taggedBounds:         segment(header{op: opReadResponse, last: true, key: sinkKey, offset: address(sinkAt)}, "short"),
		protectionBounds:     askToRead(readableKey, readableAt, partSize+1),
		protectionRights:     askToRead(writableKey, writableAt, 1),
		protectionKey:        askToRead(readableKey.Next(), readableAt, 1),
		protectionInvalidate: segment(header{op: opSendInvalidate, last: true, key: 1, number: 1}, ""),
		untaggedNumber:       send(2),
		untaggedNoBuffer:     slices.Concat(send(1), send(2), send(3)),
		untaggedOffset:       segment(header{op: opSend, number: 1, offset: 1}, "late"),
		untaggedTooLong:      segment(header{op: opSend, number: 1}, strings.Repeat("s", partSize+1)),
		untaggedQueue:        segment(header{op: opSend, queue: readQueue, number: 1}, ""),
		operationOpcode:      segment(header{op: opTerminate + 1}, ""),
		operationStream:      make([]byte, untaggedHeaderSize),
	}
}

func TestTerminateCauses(t *testing.T) {
	check := func(want fault, crc bool, stream []byte) {
		for _, piece := range []int{1, len(stream)} {
			sent, end := feed(t, crc, stream, piece)
			got := noFault
			for len(sent) > 0 {
				if opcode(sent[3]&opcodeMask) == opTerminate {
					got = fault(binary.BigEndian.Uint16(sent[untaggedHeaderSize:]))
				}
				size := lengthSize + int(binary.BigEndian.Uint16(sent))
				sent = sent[size+trailerSize(size):]
			}
			if got != want || errors.Is(end, verbs.ErrDisconnected) != (want == noFault) {
				t.Errorf("sent %v and ended with %v; want %v", got, end, want)
			}
		}
	}
	for want, stream := range streams() {
		check(want, false, stream)
	}
	check(mpaCRC, true, streams()[noFault])
}

// FuzzDDP checks that no stream reaches memory that was not opened to it.
func FuzzDDP(f *testing.F) {
	for _, stream := range streams() {
		f.Add(stream, false, byte(200))
	}
	f.Add(streams()[noFault], true, byte(0))
	f.Fuzz(func(t *testing.T, stream []byte, crc bool, piece byte) {
		stream = bytes.ReplaceAll(stream[:min(len(stream), 4096)], []byte{secret}, []byte{0})
		if sent, _ := feed(t, crc, stream, int(piece)+1); bytes.Contains(sent, bytes.Repeat([]byte{secret}, 6)) {
			t.Fatalf("the peer read what it may not: %x", sent)
		}
	})
}
