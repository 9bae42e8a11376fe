package transfer

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/goiser/goiser/target"
)

// TestCopyAgreesWithModel takes sparse data from a file through two disks and back to a file, at
// places on and around the edges of blocks and cells.
func TestCopyAgreesWithModel(t *testing.T) {
	const size = 26 * cellSize
	models := [2][]byte{random(1, size), random(2, size)}
	disks := [2]*spy{newSpy(t, size), newSpy(t, size)}
	disks[0].put(t, models[0], 0)
	disks[1].put(t, models[1], 0)
	s := serve(t, target.Disk{Backend: disks[0], BlockSize: 4096}, target.Disk{Backend: disks[1]})

	generator := rand.New(rand.NewPCG(1, 2))
	edge := func() int {
		return max(0, generator.IntN(13)*cellSize+[]int{0, 0, 1, -1, 4095, 4096, -4097, 70000}[generator.IntN(8)])
	}
	in, out := filepath.Join(t.TempDir(), "in"), filepath.Join(t.TempDir(), "out")
	for round := range 20 {
		offset, length := edge(), edge()
		want := make([]byte, length)
		file, err := os.Create(in)
		must(t, err)
		for range generator.IntN(4) {
			from := min(edge(), length)
			island := want[from:min(from+edge()/3, length)]
			copy(island, random(generator.Uint64(), len(island)))
			_, err = file.WriteAt(island, int64(from))
			must(t, err)
		}
		must(t, file.Truncate(int64(length)))
		must(t, file.Close())

		options := Options{Offset: int64(offset), Length: new(int64(length)), Verify: true, WriteZeros: generator.IntN(4) == 0}
		options.Initiator.Depth = 1 + generator.IntN(8)
		first, scheme := generator.IntN(2), []string{"iscsi", "iser+tcp"}[round%2]
		ends := []End{Path(in), s.disk(scheme, first), s.disk(scheme, 1-first), Path(out)}
		what := fmt.Sprintf("round %d, %d bytes at %d", round, length, offset)
		for i := range ends[1:] {
			if err := run(t, ends[i], ends[i+1], options); err != nil {
				t.Fatalf("%s: %v", what, err)
			}
		}
		for i, disk := range disks {
			copy(models[i][offset:], want)
			same(t, fmt.Sprint(what, ": disk ", i), disk.get(t, 0, size), models[i])
		}
		back, err := os.ReadFile(out)
		must(t, err)
		same(t, what+": the copy back", back, want)
	}
}
