package target_test

import (
	"context"
	"fmt"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

// A running server gets a disk and a host, shows the one to the other, and copies the disk at one instant.
func ExampleServer_Export() {
	memory, err := backend.NewMemory(1 << 20)
	check(err)
	defer memory.Close()
	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0"}},
		Targets: []target.Target{{Name: "iqn.2026-01.com.example:disks", Exports: true}},
	})
	check(err)
	defer server.Close()

	const node = "iqn.2026-01.com.example:node1"
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	check(server.SetDisk(ctx, target.Disk{Name: "vm1", Backend: memory, Limit: target.Limit{IOPS: 2000}}))
	check(server.SetHost(ctx, target.Host{Name: "node1", Initiators: []string{node}}))
	check(server.Export(ctx, target.Export{Host: "node1", Disk: "vm1", LUN: 1}))

	disk, err := initiator.Dial(ctx, server.ExportURLs(1)[0], initiator.Options{InitiatorName: node})
	check(err)
	defer disk.Close()
	_, err = disk.WriteAt([]byte("hello"), 0)
	check(err)

	release, err := server.HoldDisks(ctx, "vm1")
	check(err)
	snapshot := make([]byte, memory.Size())
	_, err = memory.ReadAt(snapshot, 0)
	release()
	check(err)

	session := server.Sessions()[0]
	fmt.Printf("%s wrote %q with %d command\n", session.Host, snapshot[:5], session.Writes)

	check(server.Unexport(ctx, "node1", "vm1"))
	check(server.RemoveDisk(ctx, "vm1")) // The backend may now be closed.
	// Output: node1 wrote "hello" with 1 command
}
