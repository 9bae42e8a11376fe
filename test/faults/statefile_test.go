package faults

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/statefile"
	"github.com/goiser/goiser/test/internal/rig"
)

// savePath names the variable that turns this test binary into a program that saves one record and loads it.
const savePath = "GOISER_SAVE_PATH"

func TestMain(m *testing.M) {
	path := os.Getenv(savePath)
	if path == "" {
		os.Exit(m.Run())
	}
	runtime.LockOSThread() // strace counts calls by thread.
	if err := statefile.Save(path, 1, "new"); err != nil {
		panic(err)
	}
	if err := statefile.Load(path, 1, new(string)); err != nil {
		panic(err)
	}
}

// traceSave saves the record "new" in a process that strace watches.
func traceSave(t *testing.T, path string, options ...string) rig.Result {
	cmd := rig.Command(t, "strace", append(append([]string{"-f", "-qq"}, options...), os.Args[0])...)
	cmd.Env = append(cmd.Env, savePath+"="+path, "GORACE=atexit_sleep_ms=0")
	return rig.Try(t, cmd)
}

// The process is killed on entering each of its file system calls in turn.
func TestStateFileSurvivesKillAtEveryStep(t *testing.T) {
	for _, before := range []string{"", "old"} {
		seen := make(map[string]int)
		for _, call := range []string{"mkdirat", "openat", "write", "fsync", "/^rename"} {
			for nth, killed := 1, true; killed; nth++ {
				path := filepath.Join(t.TempDir(), "state", "record.json")
				if before != "" {
					rig.Check(t, statefile.Save(path, 1, before))
				}
				result := traceSave(t, path, "-e", "trace="+call, "-e", fmt.Sprintf("inject=%s:signal=KILL:when=%d", call, nth))
				killed = result.Status < 0
				if result.Status > 0 {
					t.Fatal(result.Stderr)
				}
				var got string
				err := statefile.Load(path, 1, &got)
				if err != nil && !errors.Is(err, fs.ErrNotExist) || got != "new" && (got != before || !killed) {
					t.Fatalf("killed at %s number %d: the record is %q, %v", call, nth, got, err)
				}
				if killed {
					seen[got]++
				}
				rig.Check(t, statefile.Save(path, 1, "next"))
			}
		}
		if seen[before] == 0 || seen["new"] == 0 {
			t.Errorf("the kills left %v, want both records", seen)
		}
	}
}

// A kill leaves the page cache alone. What a power cut needs shows in the order of the calls.
func TestStateFileIsSyncedAroundItsRename(t *testing.T) {
	trace := traceSave(t, filepath.Join(t.TempDir(), "above", "state", "record.json"), "-y", "-e", "trace=write,fsync,/^rename").Stderr
	order := `(?s)fsync\(\d+<\S*/above>.*write\(\d+<\S*/state/\..*fsync\(\d+<\S*/state/\..*rename.*fsync\(\d+<\S*/state>`
	if !regexp.MustCompile(order).MatchString(trace) {
		t.Errorf("want the new folder synced, then the record written, synced and renamed, then its folder synced:\n%s", trace)
	}
}

// Adding a file on FUSE to Go's epoll set waits for the filesystem's server, and holds up every socket meanwhile.
func TestStateFileStaysOutOfTheEpollSet(t *testing.T) {
	trace := traceSave(t, filepath.Join(t.TempDir(), "record.json"), "-y", "-e", "trace=epoll_ctl,fsync").Stderr
	for line := range strings.Lines(trace) {
		if strings.Contains(line, "epoll_ctl") && strings.Contains(line, "record.json") {
			t.Errorf("the file is offered to epoll: %s", line)
		}
	}
	if !strings.Contains(trace, "record.json") {
		t.Errorf("the trace does not show the save:\n%s", trace)
	}
}
