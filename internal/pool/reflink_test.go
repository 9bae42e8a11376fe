package pool

import (
	"errors"
	"os"
	"testing"
	"time"
)

func TestAReflinkPastItsDeadlineLeavesNoFile(t *testing.T) {
	source, err := os.Create(t.TempDir() + "/source")
	if err != nil {
		t.Fatal(err)
	}
	defer source.Close()
	path := source.Name() + "@late"
	err = createFile(path, snapshotMode, func(file *os.File) error { return reflinkBy(time.Time{}, file, source) })
	if _, left := os.Lstat(path); !errors.Is(err, errTooSlow) || left == nil {
		t.Errorf("got %v, and for the file %v", err, left)
	}
}
