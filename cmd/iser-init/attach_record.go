package main

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/statefile"
)

const (
	attachRecordVersion = 1
	maxAttachName       = 100
)

// attachedDisk tells one disk from another. Some targets' serials and NAAs are not unique alone.
type attachedDisk struct {
	Target string `json:"target"`
	LUN    int    `json:"lun"`
	Serial string `json:"serial"`
	NAA    string `json:"naa"`
}

func diskOf(info initiator.Info) attachedDisk {
	return attachedDisk{Target: info.Target, LUN: info.LUN, Serial: info.Serial, NAA: info.NAA}
}

// attachRecord is what outlives an attachment, so that the next is the same initiator port to the
// target. Whether there is a device is not stored: the kernel is asked, by the label.
type attachRecord struct {
	Label         string `json:"label"`
	InitiatorName string `json:"initiator_name"`
	ISID          string `json:"isid"`
	// URLs have no credentials.
	URLs []string `json:"urls"`
	attachedDisk
}

func (r attachRecord) Validate() error {
	if r.Label == "" || attachName(r.Label) != r.Label || len(r.URLs) == 0 {
		return errors.New("it lacks a label or a URL")
	}
	return new(isid).Set(r.ISID)
}

func (r attachRecord) hasPaths(urls []string) bool {
	return !slices.ContainsFunc(urls, func(url string) bool { return !slices.Contains(r.URLs, url) })
}

// keepsPaths reports whether each ISID, which goes by its URL's place, would log in where it did
// before. A portal may have a new address, but not that of another path.
func (r attachRecord) keepsPaths(urls []string) bool {
	if len(urls) < len(r.URLs) {
		return false
	}
	for i, text := range r.URLs {
		before, _ := initiator.ParseURL(text)
		now, _ := initiator.ParseURL(urls[i])
		if urls[i] != text && slices.Contains(r.URLs, urls[i]) || !strings.EqualFold(now.Target, before.Target) {
			return false
		}
	}
	return true
}

// attachment is a folder with a record, the server's socket and its log. The server holds a lock
// on the folder for as long as it lives.
type attachment struct {
	name, dir string
	attachRecord
	lock *os.File
	// isNew says that no session has used the record yet.
	isNew bool
}

func attachmentsDir() string {
	dir, _ := filepath.Abs(filepath.Join(cli.StateDir(), "attach"))
	return dir
}

// attachName makes text fit for a file's name.
func attachName(text string) string {
	text = strings.TrimLeft(regexp.MustCompile(`[^\w.-]+`).ReplaceAllString(text, "_"), "._-")
	return cmp.Or(text[:min(len(text), maxAttachName)], "disk")
}

func loadAttachment(name string) (*attachment, error) {
	a := &attachment{name: name, dir: filepath.Join(attachmentsDir(), name)}
	return a, statefile.Load(a.recordPath(), attachRecordVersion, &a.attachRecord)
}

// loadAttachments returns those that can be read, even with an error.
func loadAttachments() (all []*attachment, err error) {
	entries, err := os.ReadDir(attachmentsDir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if a, failure := loadAttachment(entry.Name()); failure == nil {
			all = append(all, a)
		} else if entry.IsDir() && !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
		}
	}
	return all, err
}

// reserveAttachment finds or makes the attachment for a disk. Unless another process has its lock,
// it is returned locked, and stored as wanted.
func reserveAttachment(name string, wanted attachRecord) (*attachment, error) {
	all, err := lockDir(attachmentsDir(), unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer all.Close()
	if name == "" {
		if name, err = nameFor(wanted); err != nil {
			return nil, err
		}
	}
	a, err := loadAttachment(name)
	if a.isNew = errors.Is(err, fs.ErrNotExist); err != nil && !a.isNew {
		return nil, err
	}
	if locked, err := a.tryLock(); !locked {
		return a, err
	}
	if err := a.update(wanted); err != nil {
		_ = a.lock.Close()
		return nil, err
	}
	return a, nil
}

// nameFor returns the name that the disk has, or had, or else an unused one.
func nameFor(wanted attachRecord) (name string, err error) {
	known, err := loadAttachments()
	if err != nil {
		return "", err
	}
	for _, a := range known {
		if a.InitiatorName != wanted.InitiatorName || !a.sameDisk(wanted.attachedDisk) {
			continue
		}
		if path, _, err := blockdev.Find(a.Label); path != "" || err != nil {
			return a.name, err
		}
		name = cmp.Or(name, a.name)
	}
	if name != "" {
		return name, nil
	}
	base := attachName(cmp.Or(wanted.NAA, wanted.Serial, wanted.Target))
	name = base
	for n := 2; slices.ContainsFunc(known, func(a *attachment) bool { return a.name == name }); n++ {
		name = fmt.Sprintf("%s-%d", base, n)
	}
	return name, nil
}

// sameDisk allows for a disk that is reached through another of the targets that it was before.
func (r attachRecord) sameDisk(d attachedDisk) bool {
	if r.Serial != d.Serial || r.NAA != d.NAA {
		return false
	}
	return slices.ContainsFunc(r.URLs, func(text string) bool {
		url, _ := initiator.ParseURL(text)
		return strings.EqualFold(url.Target, d.Target) && url.LUN == d.LUN
	})
}

func (a *attachment) update(wanted attachRecord) error {
	fresh := isid(initiator.NewISID())
	wanted.Label = cmp.Or(a.Label, "goiser-"+strings.ToLower(rand.Text()))
	wanted.ISID = cmp.Or(wanted.ISID, a.ISID, fresh.String())
	path, frontend, err := blockdev.Find(wanted.Label)
	switch {
	case err != nil:
		return err
	case frontend != blockdev.Ublk:
	case !a.sameDisk(wanted.attachedDisk):
		return fmt.Errorf("%s waits for another disk, with the serial %q; attach that one, or detach %[1]s first", path, a.Serial)
	// Only a login with the same name and ISID ends the writes that the dead server left on the wire.
	case a.InitiatorName != wanted.InitiatorName || a.ISID != wanted.ISID || !a.keepsPaths(wanted.URLs):
		return fmt.Errorf("resuming %s takes its initiator name %s, its ISID %s and all its paths in order (%s); give those, or detach it first",
			path, a.InitiatorName, a.ISID, strings.Join(a.URLs, " "))
	}
	a.attachRecord = wanted
	return statefile.Save(a.recordPath(), attachRecordVersion, wanted)
}

// forgetIfNew leaves nothing of a first attempt that failed. The caller has the lock.
func (a *attachment) forgetIfNew() {
	if path, _, err := blockdev.Find(a.Label); !a.isNew || path != "" || err != nil {
		return
	}
	if all, err := lockDir(filepath.Dir(a.dir), unix.LOCK_EX); err == nil {
		_ = os.RemoveAll(a.dir)
		_ = all.Close()
	}
}

func (a *attachment) tryLock() (locked bool, err error) {
	if a.lock, err = lockDir(a.dir, unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return false, nil
	}
	return err == nil, err
}

func lockDir(path string, how int) (*os.File, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("%w; attachments need a writable state directory, which STATE_DIRECTORY names", err)
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), how); err != nil {
		_ = dir.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return dir, nil
}

func (a *attachment) recordPath() string { return filepath.Join(a.dir, "record.json") }
func (a *attachment) logPath() string    { return filepath.Join(a.dir, "log") }
