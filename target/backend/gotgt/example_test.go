package gotgt_test

import (
	"context"
	"fmt"
	"log"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend/gotgt"
)

// volume is a RemoteBackingStore, as it was written for gotgt.
type volume []byte

func (v volume) ReadAt(p []byte, off int64) (int, error)  { return copy(p, v[off:]), nil }
func (v volume) WriteAt(p []byte, off int64) (int, error) { return copy(v[off:], p), nil }
func (volume) Sync() (int, error)                         { return 0, nil }
func (volume) Unmap(_, _ int64) (int, error)              { return 0, nil }

// A store of gotgt's, served over iSER. Its Unmap does nothing, and zeroing works all the same.
func ExampleWrap() {
	store, err := gotgt.Wrap(make(volume, 1<<20), gotgt.Options{Size: 1 << 20, Unmap: true})
	check(err)
	defer store.Close()
	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0", Transports: []target.Transport{target.ISERTCP}}},
		Targets: []target.Target{{Name: "iqn.2026-01.com.example:volume", Disks: []target.Disk{{Backend: store}}}},
	})
	check(err)
	defer server.Close()

	ctx := context.Background()
	disk, err := initiator.Dial(ctx, server.URLs()[0], initiator.Options{})
	check(err)
	defer disk.Close()
	text := []byte("hello")
	_, err = disk.WriteAt(text, 4093)
	check(err)
	check(disk.WriteZeroes(ctx, 4096, 8192))
	_, err = disk.ReadAt(text, 4093)
	check(err)
	fmt.Printf("%q\n", text)
	// Output: "hel\x00\x00"
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
