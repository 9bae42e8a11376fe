package stalls

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

// The server is in this process, so that the test can make it collect garbage. That waits for every
// goroutine that is in a raw system call.
func TestFrozenFilesystemHoldsUpOnlyItsOwnWrites(t *testing.T) {
	for _, kind := range []string{"xfs", "ext4"} {
		for _, direct := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s,direct=%v", kind, direct), func(t *testing.T) {
				const writers, each = 8, 8
				frozen, other := rig.NewFilesystem(t, kind), rig.NewFilesystem(t, kind)
				s := rig.ServeStateless(t, rig.Disks(
					openFile(t, rig.FileIn(t, frozen.Dir, "disk", mib), backend.FileOptions{Direct: direct}),
					openFile(t, rig.FileIn(t, other.Dir, "disk", mib), backend.FileOptions{Direct: true}),
					rig.Memory(t, mib)))
				var hosts []*rig.Peer
				for i := range writers {
					hosts = append(hosts, login(t, s.Address, fmt.Sprint("writer", i)))
					works(t, hosts[i], 0)
				}
				thaw := frozen.Freeze()
				for i, p := range hosts {
					for j := range each {
						postWrite(p, 0, i*each+j, byte(i))
					}
				}
				for _, p := range append(hosts, login(t, s.Address, "late")) {
					runtime.GC()
					works(t, p, 1)
					works(t, p, 2)
				}
				thaw()
				for i, p := range hosts {
					for range each {
						good(t, "a write after the thaw", p.Finish(nil))
					}
					holds(t, p, 0, i*each, byte(i))
				}
			})
		}
	}
}

// The read and the flush arrive together, so one goroutine takes in both.
func TestRingReadDoesNotWaitForAnotherDisksFlush(t *testing.T) {
	server := rig.NewFileServer(t, mib)
	s := startTargetProcess(t, disk(0, server.Path), disk(1, rig.FileIn(t, rig.NewFilesystem(t, "xfs").Dir, "disk", mib), "direct = true"))
	p := s.login("host")
	works(t, p, 0)
	works(t, p, 1)
	resume := server.Stop()
	const rounds = 6
	for range rounds {
		read := p.Command(1, scsi.Read(0, 64<<10/block), iscsi.Reads, 64<<10)
		_, err := p.Conn.Write(append(p.Encode(read, nil), p.Encode(p.Command(0, scsi.SynchronizeCache(), 0, 0), nil)...))
		rig.Check(t, err)
		if reply := good(t, "the read", p.Finish(nil)); reply.Header.Get(iscsi.TaskTag) != read.Get(iscsi.TaskTag) {
			t.Fatal("a flush was answered while its file server was stopped")
		}
	}
	resume()
	for range rounds {
		good(t, "a flush", p.Finish(nil))
	}
}

// The session's own thread has a stalled disk's transfers on its ring when it is asked for another
// disk, and when it ends.
func TestSessionLeavesItsRingBehindForAnotherDomain(t *testing.T) {
	frozen, other := rig.NewFilesystem(t, "xfs"), rig.NewFilesystem(t, "xfs")
	s := rig.ServeStateless(t, rig.Disks(
		openFile(t, rig.FileIn(t, frozen.Dir, "disk", mib), backend.FileOptions{Direct: true}),
		openFile(t, rig.FileIn(t, other.Dir, "disk", mib), backend.FileOptions{Direct: true})))
	stall := func(name string) (p *rig.Peer, thaw func()) {
		p, thaw = login(t, s.Address, name), frozen.Freeze()
		postWrite(p, 0, 0, 1)
		unanswered(p)
		return p, thaw
	}
	staying, thaw := stall("staying")
	works(t, staying, 1)
	thaw()
	good(t, "the write after the thaw", staying.Finish(nil))

	leaving, thaw := stall("leaving")
	leaving.Conn.Close()
	rig.Eventually(t, "the session is gone", func() bool { return len(s.Status().Sessions) == 1 })
	thaw()
	rig.Eventually(t, "the buffers are back", func() bool { return s.Status().BuffersLent == 0 })
}

// Once the device's queue is full, even a read that is meant not to wait does.
func TestBusyDeviceHoldsUpNoOtherDisk(t *testing.T) {
	const sessions, depth = 8, 32
	device, behind := rig.NewSlowDevice(t)
	s := startTargetProcess(t, disk(0, device), disk(1, "memory:1M"))
	var hosts []*rig.Peer
	for i := range sessions {
		hosts = append(hosts, s.login(fmt.Sprint("host", i)))
	}
	holds(t, hosts[0], 0, 0, 0)
	resume := behind.Stop()
	for i, p := range hosts {
		for j := range depth {
			p.Send(p.Command(0, readCDB((1+i*depth+j)*mib/page), iscsi.Reads, page), nil)
		}
	}
	for _, p := range hosts {
		works(t, p, 1)
	}
	resume()
	for _, p := range hosts {
		for range depth {
			good(t, "a read of the device", p.Finish(nil))
		}
	}
}

const onlyKept = "[[target.allow]]\ninitiator = 'iqn.2026-01.test:kept'\n"

func TestReloadsGoOnBesideAStoppedFileServer(t *testing.T) {
	t.Parallel()
	served, late := rig.NewFileServer(t, mib), rig.NewFileServer(t, mib)
	nas, memory := disk(0, served.Path, "size = '1M'"), disk(1, "memory:1M")
	s := startTargetProcess(t, nas, memory)
	kept, revoked := s.login("kept"), s.login("revoked")
	works(t, kept, 0)
	resume, resumeLate := served.Stop(), late.Stop()
	kept.Send(kept.Command(0, scsi.SynchronizeCache(), 0, 0), nil)

	says(t, s.reload(nas, memory, onlyKept), "changed access")
	revoked.ExpectClose()
	added := disk(2, late.Path)
	says(t, s.reload(nas, memory, added, onlyKept), "added LUN 2", "has not answered")
	says(t, s.reload(memory, added, onlyKept), "removed LUN 0", "has not finished")
	says(t, s.reload(nas, memory, added, onlyKept), "added LUN 0", "has not answered")
	works(t, kept, 1)

	resume()
	resumeLate()
	want(t, "the flush of the disk that was removed", kept.Finish(nil), scsi.StatusTaskAborted)
	for _, lun := range []int{0, 2} { // Neither needs another reload.
		awaitHealth(t, s.status, lun, target.HealthReady, "")
		works(t, s.login("kept"), uint16(lun))
	}
}

func TestFilesAreCreatedAndGrownOnceTheirFilesystemThaws(t *testing.T) {
	t.Parallel()
	frozen := rig.NewFilesystem(t, "xfs")
	old, created := rig.FileIn(t, frozen.Dir, "old", mib), filepath.Join(frozen.Dir, "new")
	s := startTargetProcess(t, disk(0, old))
	writer, thaw := s.login("writer"), frozen.Freeze()
	postWrite(writer, 0, 0, 1)
	bystander := rig.FileIn(t, rig.MemoryDir(t), "bystander", mib)
	says(t, s.reload(disk(0, old, "size = '2M'"), disk(1, created, "size = '1M'", "create = true"), disk(2, bystander, "size = '1M'", "allow_shrink = true")),
		"added LUN 2", "keeps its size", "has not answered")
	works(t, s.login("host"), 2)
	rig.Check(t, os.Truncate(bystander, 3*mib)) // Its administrator has yet to edit the file.
	thaw()
	rig.Eventually(t, "both disks are as the file says", func() bool {
		disks := s.status().Disks
		return disks[0].Size == 2*mib && disks[1].Ready
	})
	works(t, s.login("host"), 1)
	s.awaitLog("is served now")
	if info, err := os.Stat(bystander); err != nil || info.Size() != 3*mib {
		t.Errorf("catching up has cut another disk: %v", err)
	}
}

func TestCutThatWaitsForItsStorageIsNotSilentlyKept(t *testing.T) {
	t.Parallel()
	frozen := rig.NewFilesystem(t, "xfs")
	path := rig.FileIn(t, frozen.Dir, "disk", 2*mib)
	s := startTargetProcess(t, disk(0, path))
	thaw := frozen.Freeze()
	says(t, s.reload(disk(0, path, "size = '1M'", "allow_shrink = true")), "keeps its size")
	s.write(disk(0, path, "size = '2M'"))
	says(t, rig.Try(t, rig.Command(t, "iser-target", "reload", "--config", s.file)).Stderr, "nothing changed", "cannot be called off")
	thaw()
	rig.Eventually(t, "the cut is served", func() bool { return s.status().Disks[0].Size == mib })
}

// The file opens, and its server stops while the reload waits for other storage.
func TestDiskThatStallsJustAfterOpeningHoldsUpNoRevocation(t *testing.T) {
	t.Parallel()
	served, frozen := rig.NewFileServer(t, mib), rig.NewFilesystem(t, "xfs")
	s := startTargetProcess(t, disk(0, "memory:1M"))
	revoked, thaw := s.login("revoked"), frozen.Freeze()
	s.write(disk(0, "memory:1M"), disk(1, served.Path), disk(2, frozen.Dir+"/new", "size = '1M'", "create = true"), onlyKept)
	s.Signal(syscall.SIGHUP)
	rig.Eventually(t, "the server has opened the file", func() bool {
		descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", s.PID()))
		return slices.ContainsFunc(descriptors, func(path string) bool { name, _ := os.Readlink(path); return name == served.Path })
	})
	resume := served.Stop()
	revoked.ExpectClose()
	resume()
	thaw()
	awaitHealth(t, s.status, 1, target.HealthReady, "")
}

func TestStopFlushesTheOtherDisksBesideAStalledOne(t *testing.T) {
	frozen, synced := rig.NewFilesystem(t, "xfs"), newRemote(t)
	s := rig.ServeStateless(t, rig.Disks(openFile(t, rig.FileIn(t, frozen.Dir, "disk", mib), backend.FileOptions{}), synced))
	p, thaw := login(t, s.Address, "host"), frozen.Freeze()
	postWrite(p, 0, 0, 1)
	unanswered(p)
	closed := background(t, s.Close)
	rig.Eventually(t, "the other disk is flushed", func() bool { return synced.syncs.Load() > 0 })
	thaw()
	closed()
}

func TestHealthIsShownWithItsReason(t *testing.T) {
	t.Parallel()
	frozen, dir := rig.NewFilesystem(t, "xfs"), rig.MemoryDir(t)
	deleted, replaced := rig.FileIn(t, dir, "deleted", mib), rig.FileIn(t, dir, "replaced", mib)
	s := startTargetProcess(t, disk(0, rig.FileIn(t, frozen.Dir, "disk", mib)), disk(1, deleted), disk(2, replaced), disk(3, dir+"/absent"), disk(4, "memory:1M"))
	p, thaw := s.login("host"), frozen.Freeze()
	postWrite(p, 0, 0, 1)
	rig.Check(t, os.Remove(deleted))
	rig.Check(t, os.Rename(rig.FileIn(t, dir, "other", mib), replaced))
	for lun, disk := range []struct {
		health target.Health
		reason string
	}{
		{target.HealthStalled, "has not answered"}, {target.HealthFailed, "was deleted"},
		{target.HealthFailed, "was replaced"}, {target.HealthMissing, "does not exist"},
	} {
		awaitHealth(t, s.status, lun, disk.health, disk.reason)
		says(t, s.run("status", "--interval=0"), string(disk.health), disk.reason)
		says(t, s.get("/healthz"), "503", fmt.Sprintf("LUN %d is not ready: %s", lun, disk.health), disk.reason)
		says(t, s.get("/metrics"), fmt.Sprintf(`disk_health{health="%s",lun="%d",target="%s"} 1`, disk.health, lun, rig.TargetName))
	}
	awaitHealth(t, s.status, 4, target.HealthReady, "")
	for _, text := range []string{"disk stalled", "was deleted", "was replaced"} {
		s.awaitLog(text)
	}
	thaw()
	good(t, "the write", p.Finish(nil))
	awaitHealth(t, s.status, 0, target.HealthReady, "")
	s.awaitLog("stall ended")
}

func TestUnreadLogBlocksNothing(t *testing.T) {
	s := newTargetProcess(t, disk(0, "memory:1M"))
	unread, log, err := os.Pipe()
	rig.Check(t, err)
	defer unread.Close()
	defer log.Close()
	const pipeCapacity = 64 << 10
	_, err = log.Write(make([]byte, pipeCapacity))
	rig.Check(t, err)
	cmd := rig.Command(t, "iser-target", "serve", "--config", s.file)
	urls := new(rig.Output)
	cmd.Stdout, cmd.Stderr = urls, log
	rig.Check(t, cmd.Start())
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	rig.Eventually(t, "the server listens", func() bool { return urls.String() != "" })
	works(t, s.login("host"), 0)
	says(t, s.reload(disk(0, "memory:1M"), disk(1, "memory:1M")), "added LUN 1")
	works(t, s.login("other"), 1)
}
