package transfer

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/goiser/goiser/target/backend"
)

func TestServedFileIsNotReplaced(t *testing.T) {
	data := random(1, mib)
	path, other := sparseFile(t, mib, data, 0), Path(sparseFile(t, mib, nil))
	openFile(t, path)
	stream, err := os.OpenFile(path, os.O_RDWR, 0)
	must(t, err)
	defer stream.Close()
	for _, served := range []End{Path(path), Stream(stream, "the stream")} {
		failsWith(t, run(t, other, served, Options{}), ErrInUse)
		must(t, run(t, served, Path(filepath.Join(t.TempDir(), "out")), Options{}))
	}
	got, err := os.ReadFile(path)
	must(t, err)
	same(t, "the served file", got, data)
}

func TestReadersShareAFile(t *testing.T) {
	path := sparseFile(t, mib, nil)
	reader, err := backend.OpenFile(path, backend.FileOptions{ReadOnly: true})
	must(t, err)
	defer reader.Close()
	must(t, run(t, Path(path), Path(filepath.Join(t.TempDir(), "out")), Options{}))
	failsWith(t, run(t, Path(path), Path(path), Options{}), ErrInUse)
	must(t, reader.Close())
	must(t, run(t, Path(path), Path(path), Options{Verify: true}))
}

func TestFilesAreLockedForAsLongAsTheCopyRuns(t *testing.T) {
	from, to := sparseFile(t, mib, nil), sparseFile(t, mib, nil)
	stream, err := os.Open(from)
	must(t, err)
	defer stream.Close()
	var refusals []error
	must(t, run(t, Stream(stream, "the stream"), Path(to), Options{Progress: func(Progress) {
		for _, path := range []string{from, to} {
			_, err := backend.OpenFile(path, backend.FileOptions{})
			refusals = append(refusals, err)
		}
	}}))
	if len(refusals) == 0 {
		t.Fatal("no progress was reported")
	}
	for _, err := range refusals {
		failsWith(t, err, backend.ErrInUse)
	}
	openFile(t, from)
	openFile(t, to)
}

func TestFileThatIsServedMeanwhileIsNotReplaced(t *testing.T) {
	late, to := sparseFile(t, 2*mib, nil), filepath.Join(t.TempDir(), "out")
	openFile(t, late)
	err := run(t, Path(sparseFile(t, mib, nil)), Path(to), Options{Progress: func(Progress) { _ = os.Link(late, to) }})
	failsWith(t, err, ErrInUse)
	stat, err := os.Stat(to)
	must(t, err)
	equal(t, "the file's size", stat.Size(), 2*mib)
}
