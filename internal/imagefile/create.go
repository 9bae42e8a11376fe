// Package imagefile creates raw disk images, and recognises the files that are images of another format.
package imagefile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/goiser/goiser/internal/storagefile"
)

// Create makes a sparse file that is still there after a power cut. It fails if the file exists.
//
// Unless whileEmpty is nil, Create calls it before the file gets its size. An empty file is never
// served, so whatever that function does is done before any initiator sees the disk, even after a crash.
func Create(path string, size int64, whileEmpty func() error) error {
	if size < 0 {
		return fmt.Errorf("a file cannot have %d bytes: give a size above zero", size)
	}
	file, err := storagefile.Open(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	if whileEmpty != nil {
		err = whileEmpty()
	}
	if err == nil {
		err = file.Truncate(size)
	}
	if err != nil {
		os.Remove(path)
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	return errors.Join(file.Sync(), dir.Sync())
}
