package target_test

import (
	"context"
	"fmt"
	"log"
	"sync"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

// A target inside a program, and a client of it.
func Example() {
	memory, err := backend.NewMemory(64 << 20)
	check(err)
	defer memory.Close() // After the server has let go of it.

	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0", Transports: []target.Transport{target.ISERTCP}}},
		Targets: []target.Target{{Name: "iqn.2026-01.com.example:scratch", Disks: []target.Disk{{Backend: memory}}}},
	})
	check(err)
	defer server.Close()

	disk, err := initiator.Dial(context.Background(), server.URLs()[0], initiator.Options{})
	check(err)
	defer disk.Close()
	_, err = disk.WriteAt([]byte("hello"), 4096)
	check(err)

	text := make([]byte, 5)
	_, err = memory.ReadAt(text, 4096)
	check(err)
	fmt.Printf("%s, over %s\n", text, server.Status().Sessions[0].Transport)
	// Output: hello, over iser+tcp
}

// sparse is a backend of one tebibyte that stores only the blocks that were written. The target
// passes whole blocks, from many goroutines.
type sparse struct {
	mu     sync.RWMutex
	blocks map[int64][blockSize]byte // By offset.
}

const blockSize = 4096

func (s *sparse) ReadAt(p []byte, off int64) (int, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for at := 0; at < len(p); at += blockSize {
		*(*[blockSize]byte)(p[at:]) = s.blocks[off+int64(at)] // Holes too: p holds stale bytes.
	}
	return len(p), nil
}

func (s *sparse) WriteAt(p []byte, off int64) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for at := 0; at < len(p); at += blockSize {
		s.blocks[off+int64(at)] = [blockSize]byte(p[at:]) // A copy: p is only lent.
	}
	return len(p), nil
}

// Discard is optional. It makes the disk thin provisioned.
func (s *sparse) Discard(off, length int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for end := off + length; off < end; off += blockSize {
		delete(s.blocks, off)
	}
	return nil
}

func (*sparse) Size() int64  { return 1 << 40 }
func (*sparse) Sync() error  { return nil }
func (*sparse) Close() error { return nil }

// Anything that has bytes at offsets can be a disk.
func Example_customBackend() {
	store := &sparse{blocks: make(map[int64][blockSize]byte)}
	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0"}},
		Targets: []target.Target{{Name: "iqn.2026-01.com.example:sparse", Disks: []target.Disk{{Backend: store, BlockSize: blockSize}}}},
	})
	check(err)

	ctx := context.Background()
	disk, err := initiator.Dial(ctx, server.URLs()[0], initiator.Options{})
	check(err)
	_, err = disk.WriteAt(make([]byte, 3*blockSize), 1<<39)
	check(err)
	check(disk.Discard(ctx, 1<<39, blockSize))
	fmt.Println(disk.Size()>>30, "GiB, thin:", disk.Info().Thin)
	check(disk.Close())

	check(server.Shutdown(ctx))
	fmt.Println(len(store.blocks), "blocks stored")
	// Output:
	// 1024 GiB, thin: true
	// 2 blocks stored
}

// remote stands for storage across a network, whose client library takes a callback.
type remote struct{ *sparse }

func (r remote) request(write bool, p []byte, off int64, done func(error)) {
	move := r.ReadAt
	if write {
		move = r.WriteAt
	}
	go func() {
		_, err := move(p, off)
		done(err)
	}()
}

// Start implements backend.Starter. Nothing here is cached, so every write is durable.
func (r remote) Start(t *backend.Transfer) bool {
	r.request(t.Write, t.Data, t.Offset, t.Complete)
	return true
}

// Properties says that all disks on this cluster stall together.
func (remote) Properties() backend.Properties {
	return backend.Properties{Uncached: true, FailureDomain: "example cluster"}
}

// A backend can run many transfers at once, with no thread waiting for each.
func Example_asynchronousBackend() {
	store := remote{&sparse{blocks: make(map[int64][blockSize]byte)}}
	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0"}},
		Targets: []target.Target{{Name: "iqn.2026-01.com.example:remote", Disks: []target.Disk{{Backend: store, BlockSize: blockSize}}}},
	})
	check(err)
	defer server.Close()

	disk, err := initiator.Dial(context.Background(), server.URLs()[0], initiator.Options{})
	check(err)
	defer disk.Close()
	_, err = disk.WriteAt([]byte("hello"), 0)
	check(err)
	text := make([]byte, 5)
	_, err = disk.ReadAt(text, 0)
	check(err)
	fmt.Printf("%s, from a disk that is %s\n", text, server.Status().Disks[0].Health)
	// Output: hello, from a disk that is ready
}

// A disk is added while the server runs.
func ExampleServer_Reload() {
	serving := func(disks ...target.Disk) target.Config {
		return target.Config{
			Portals: []target.Portal{{Address: "127.0.0.1:0"}},
			Targets: []target.Target{{Name: "iqn.2026-01.com.example:disks", Disks: disks}},
		}
	}
	first := target.Disk{LUN: 0, Name: "first", Backend: backend.NewNull(1 << 30)}
	server, err := target.Start(serving(first))
	check(err)
	defer server.Close()

	changes, err := server.Reload(serving(first, target.Disk{LUN: 1, Name: "second", Backend: backend.NewNull(1 << 30)}))
	check(err)
	fmt.Println(changes)
	// Output: [added LUN 1 of iqn.2026-01.com.example:disks: "second"]
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
