package main

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

// TestCopyAgreesWithModel copies sparse files to and from places on and around the edges of blocks
// and cells.
func TestCopyAgreesWithModel(t *testing.T) {
	must := func(_ any, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	model := make([]byte, 26*cellSize)
	fill(model, 1)
	disk, err := backend.NewMemory(int64(len(model)))
	must(disk, err)
	defer disk.Close()
	must(disk.WriteAt(model, 0))
	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0", Transports: []target.Transport{target.TCP, target.ISERTCP}}},
		Targets: []target.Target{{Name: scriptTarget, Disks: []target.Disk{{Backend: disk, BlockSize: 4096}}}},
	})
	must(server, err)
	defer server.Close()

	dice := rand.New(rand.NewPCG(1, 2))
	edge := func() int {
		return max(0, dice.IntN(13)*cellSize+[]int{0, 0, 1, -1, 4095, 4096, -4097, 70000}[dice.IntN(8)])
	}
	in, out := filepath.Join(t.TempDir(), "in"), filepath.Join(t.TempDir(), "out")
	for round := range 20 {
		offset, length, url := edge(), edge(), server.URLs()[round%2]
		want := model[offset:][:length]
		clear(want)
		file, err := os.Create(in)
		must(file, err)
		for range dice.IntN(4) {
			from := min(edge(), length)
			island := want[from:min(from+edge()/3, length)]
			fill(island, dice.Uint64())
			must(file.WriteAt(island, int64(from)))
		}
		must(nil, file.Truncate(int64(length)))
		must(nil, file.Close())

		for _, sides := range [][]string{{in, url}, {url, out}} {
			root := newRoot()
			root.SetArgs(append([]string{"copy", "--verify", "--initiator-name", scriptTarget, "--offset", fmt.Sprint(offset), "--length", fmt.Sprint(length)}, sides...))
			must(root.ExecuteContextC(t.Context()))
		}
		stored := make([]byte, len(model))
		must(disk.ReadAt(stored, 0))
		if back, _ := os.ReadFile(out); !bytes.Equal(stored, model) || !bytes.Equal(back, want) {
			t.Fatalf("round %d, %d bytes at %d: the disk is right: %v; the copy back is right: %v",
				round, length, offset, bytes.Equal(stored, model), bytes.Equal(back, want))
		}
	}
}
