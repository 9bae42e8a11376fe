package admin

import (
	"fmt"
	"net"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/diskstate"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

func (s *site) info(lun int) initiator.Info {
	s.t.Helper()
	disk := rig.Dial(s.t, fmt.Sprintf("iscsi://%s/%s/%d", s.address, rig.TargetName, lun), initiator.Options{})
	defer disk.Close()
	return disk.Info()
}

func TestOnlyANewDiskTakesItsSectorSize(t *testing.T) {
	t.Parallel()
	device := func() string { return newLoop(t, rig.File(t, 1<<20), "--sector-size=4096") }
	fresh, older, late := device(), device(), device()
	s := newSite(t, diskTable(0, fresh)+diskTable(1, older)+diskTable(2, device(), "serial = 'imported'")+
		diskTable(3, device(), "block_size = 512")+diskTable(4, device(), "physical_block_size = 512")+diskTable(5, late))
	rig.Check(t, os.MkdirAll(s.path("state/disks"), 0o700))
	const released = `{"version": 1, "state": {"serial": "old", "naa": "3000000000000001"}}`
	rig.Check(t, os.WriteFile(diskstate.Path(s.path("state"), older, diskstate.Identity), []byte(released), 0o600))
	expect := func(want ...int) {
		t.Helper()
		for lun, size := range want {
			if got, shown := s.info(lun).BlockSize, s.status().Disks[lun].BlockSize; got != size || shown != size {
				t.Errorf("LUN %d has blocks of %d, and the status says %d; want %d", lun, got, shown, size)
			}
		}
	}

	// A disk is still new after a start at which it could not be opened.
	claim, err := os.OpenFile(late, os.O_RDONLY|os.O_EXCL, 0)
	rig.Check(t, err)
	s.start().Kill()
	rig.Check(t, claim.Close())
	s.Restart()
	s.awaitDisks()
	expect(4096, 512, 512, 512, 512, 4096)

	s.Kill()
	rig.Run(t, "losetup", "--sector-size=512", fresh)
	s.Restart()
	expect(4096, 512, 512, 512, 512, 4096)
	s.write(diskTable(0, fresh, "block_size = 4096"))
	if changes := s.reload(); strings.Contains(changes, "LUN 0") {
		t.Errorf("naming the size that a disk has changes it:\n%s", changes)
	}
}

func TestPhysicalBlockSizeCanBeSet(t *testing.T) {
	t.Parallel()
	file := rig.File(t, 1<<20)
	s := newSite(t, diskTable(0, file)).start()
	for keys, want := range map[string]int{"": 4096, "physical_block_size = 512": 512, "physical_block_size = '64K'\nblock_size = 4096": 64 << 10} {
		s.write(diskTable(0, file, keys))
		s.reload()
		if got := s.info(0).PhysicalBlockSize; got != want {
			t.Errorf("%q gives %d, want %d", keys, got, want)
		}
	}
}

func TestAnImageIsRefusedWithTheCommandThatConvertsIt(t *testing.T) {
	t.Parallel()
	for _, kind := range [][]string{
		{"qcow2"}, {"qcow"}, {"vhdx"}, {"vmdk"}, {"vmdk", "-o", "subformat=streamOptimized"}, {"vmdk", "-o", "subformat=monolithicFlat"},
	} {
		s := newSite(t, "")
		image := s.path("it's an $image")
		rig.Run(t, "qemu-img", append(append([]string{"create", "-f"}, kind...), image, "8M")...)
		before, err := os.ReadFile(image)
		rig.Check(t, err)
		var refusal rig.Result
		for _, path := range []string{"gotgt:file:" + image, image} {
			refusal = s.run("serve", "--listen", s.address, path)
			if refusal.Status != 1 || !strings.Contains(refusal.Stderr, "--format raw") {
				t.Fatalf("%q gives %+v", kind, refusal)
			}
		}
		after, err := os.ReadFile(image)
		rig.Check(t, err)
		rig.Same(t, "the image", after, before)
		rig.Run(t, "sh", "-c", regexp.MustCompile("`(.*)`").FindStringSubmatch(refusal.Stderr)[1])
		s.write(diskTable(0, image+".raw"))
		if size := s.start().info(0).Size; size != 8<<20 {
			t.Errorf("%q converts to %d bytes", kind, size)
		}
	}
}

func TestOnlyANewDiskIsProbed(t *testing.T) {
	t.Parallel()
	header := append([]byte("QFI\xfb\x00\x00\x00\x03"), make([]byte, 504)...)
	image := func() string { return rig.File(t, 1<<20, header...) }
	written, insisted, refused := rig.File(t, 1<<20), image(), image()
	others := diskTable(2, image(), "serial = 'imported'") + diskTable(3, refused, "size = '2M'")
	s := newSite(t, diskTable(0, written)+diskTable(1, insisted, "format = 'raw'")+others).start()
	disk, err := s.dial("iscsi", initiator.Options{})
	rig.Check(t, err)
	_, err = disk.WriteAt(header, 0)
	rig.Check(t, err)
	rig.Check(t, disk.Close())

	// A disk that has only been listed as not ready still counts as new.
	body := diskTable(0, written) + diskTable(1, insisted) + others
	s.write(body)
	s.Restart()
	for lun, disk := range s.status().Disks {
		if disk.Ready != (lun != 3) {
			t.Errorf("after a restart: %+v", disk)
		}
	}
	if info, err := os.Stat(refused); err != nil || info.Size() != 1<<20 {
		t.Errorf("the refused image has been resized: %v, %v", info, err)
	}
	if warnings := s.warnings(); strings.Count(warnings, "qemu-img") != 1 {
		t.Errorf("check says:\n%s", warnings)
	}
	s.write(body + diskTable(4, image(), "read_only = true"))
	if refusal := s.run("reload"); refusal.Status != 1 || !strings.Contains(refusal.Stderr, "qemu-img convert") {
		t.Errorf("a reload that adds an image gives %+v", refusal)
	}

	file, err := backend.OpenFile(image(), backend.FileOptions{})
	rig.Check(t, err)
	t.Cleanup(func() { _ = file.Close() })
	rig.Dial(t, rig.Serve(t, rig.Disks(file)).URL("iscsi", 0), initiator.Options{})
}

func TestQEMUAndTheServerKeepEachOtherOut(t *testing.T) {
	t.Parallel()
	for kind, newDisk := range map[string]func(*testing.T) (path, prefix string){
		"file":   func(t *testing.T) (string, string) { return rig.File(t, 1<<20), "" },
		"gotgt":  func(t *testing.T) (string, string) { return rig.File(t, 1<<20), "gotgt:file:" },
		"device": func(t *testing.T) (string, string) { return newLoop(t, rig.File(t, 1<<20)), "" },
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			path, prefix := newDisk(t)
			s := newSite(t, diskTable(0, prefix+path))
			write := func() rig.Result {
				return rig.Try(t, rig.Command(t, "qemu-io", "-f", "raw", "-c", "write 0 512", path))
			}
			s.start()
			if result := write(); result.Status == 0 || !strings.Contains(result.Stderr, "lock") {
				t.Errorf("beside the server, qemu-io gives %+v", result)
			}
			rig.Run(t, "qemu-img", "info", "--force-share", path)
			s.Kill()

			command := rig.Command(t, "qemu-io", "-f", "raw", path)
			input, err := command.StdinPipe()
			rig.Check(t, err)
			qemu := rig.Start(t, command)
			fmt.Fprintln(input, "length")
			qemu.Line("")
			s.Restart()
			wantParts(t, s.status().Disks[0].Reason, "in use")
			rig.Check(t, input.Close())
			s.awaitDisks()
		})
	}
}

func TestACreatedFileIsANewDisk(t *testing.T) {
	t.Parallel()
	const other = "[[target.disk]]\nlun = 1\npath = 'memory:1M'\n"
	plain, creating := diskTable(0, "disk.img")+other, diskTable(0, "disk.img", "size = '1M'", "create = true")+other
	s := newSite(t, creating).start()
	reserve := func() (serial string) {
		peer := s.login(otherInitiator)
		defer peer.Conn.Close()
		peer.Attentions(0)
		list := scsi.AppendReserveOut(nil, 0, 0xa1, true)
		if reply := peer.Do(0, scsi.PersistentReserveOut(scsi.ActionRegisterAndIgnore, 0), 0, list); reply.Status != scsi.StatusGood {
			t.Fatalf("a registration gives %v", reply.Sense)
		}
		return s.status().Disks[0].Serial
	}
	expect := func(when, former string, isNew bool) {
		t.Helper()
		first := s.status().Disks[0]
		s.Restart()
		second := s.status().Disks[0]
		if first.Serial != second.Serial || (first.Serial != former) != isNew ||
			(len(first.Reservations.Registrations) == 0) != isNew || (len(second.Reservations.Registrations) == 0) != isNew {
			t.Errorf("%s, the disk %s is %+v, and after a restart %+v", when, former, first, second)
		}
	}
	remove := func() { rig.Check(t, os.Remove(s.path("disk.img"))) }

	former := reserve()
	expect("with its file", former, false)
	remove()
	s.Restart()
	rig.Eventually(t, "the log warns", func() bool { return strings.Contains(s.Log(), "new, empty disk") })
	expect("created at a start", former, true)

	former = reserve()
	s.write(other)
	s.reload()
	remove()
	s.write(creating)
	s.reload()
	expect("created by a reload", former, true)

	former = reserve()
	remove()
	s.write(plain)
	s.Restart()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, err)
	defer taken.Close()
	s.write(creating + fmt.Sprintf("[[portal]]\nlisten = %q\n", taken.Addr()))
	if refusal := s.run("reload"); refusal.Status != 1 {
		t.Fatalf("the reload gives %+v", refusal)
	}
	s.write(plain)
	expect("after a refused reload", former, false)
	s.write(creating)
	s.reload()
	expect("created in place of a missing disk", former, true)
}
