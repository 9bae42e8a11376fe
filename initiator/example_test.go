package initiator_test

import (
	"context"
	"fmt"
	"log"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

// exampleTarget serves a disk of 1 MiB, and returns its URL.
func exampleTarget() (url string, stop func()) {
	disk, err := backend.NewMemory(1 << 20)
	if err != nil {
		log.Fatal(err)
	}
	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0"}},
		Targets: []target.Target{{Name: "iqn.2026-01.com.example:disk", Disks: []target.Disk{{Backend: disk}}}},
	})
	if err != nil {
		log.Fatal(err)
	}
	return fmt.Sprintf("iser+tcp://%v/iqn.2026-01.com.example:disk/0", server.Addrs()[0]), func() {
		server.Close()
		disk.Close()
	}
}

func ExampleDial() {
	url, stop := exampleTarget()
	defer stop()

	ctx := context.Background()
	disk, err := initiator.Dial(ctx, url, initiator.Options{})
	if err != nil {
		panic(err)
	}
	defer disk.Close()

	if _, err := disk.WriteAt([]byte("hello"), 1000); err != nil {
		panic(err)
	}
	if err := disk.Sync(ctx); err != nil {
		panic(err)
	}
	text := make([]byte, 5)
	if _, err := disk.ReadAt(text, 1000); err != nil {
		panic(err)
	}
	fmt.Println(disk.Size(), string(text))
	// Output: 1048576 hello
}

// This reads a whole disk with eight requests in flight, each on its own part of the queue's memory.
func ExampleOpenQueue() {
	url, stop := exampleTarget()
	defer stop()

	const depth, size = 8, 64 << 10
	ctx := context.Background()
	queue, err := initiator.OpenQueue(ctx, url, depth*size, initiator.Options{})
	if err != nil {
		panic(err)
	}
	defer queue.Close()

	var next, read int64
	submit := func(r *initiator.Request) {
		if next < queue.Info().Size {
			r.Offset, next = next, next+size
			queue.Submit(r)
		}
	}
	for i := range depth {
		submit(&initiator.Request{Op: initiator.OpRead, Data: queue.Memory()[i*size:][:size]})
	}
	for read < next {
		finished, err := queue.Wait(ctx)
		if err != nil {
			panic(err)
		}
		for _, r := range finished {
			if r.Err != nil {
				panic(r.Err)
			}
			read += int64(len(r.Data))
			submit(r)
		}
	}
	fmt.Println(read)
	// Output: 1048576
}

func ExampleDiscover() {
	url, stop := exampleTarget()
	defer stop()

	targets, err := initiator.Discover(context.Background(), url, initiator.Options{})
	if err != nil {
		panic(err)
	}
	fmt.Println(targets[0].Name)
	// Output: iqn.2026-01.com.example:disk
}

func ExampleParseURL() {
	url, err := initiator.ParseURL("iser://alice%secret@[2001:db8::1]/iqn.2026-01.com.example:disk/3")
	if err != nil {
		panic(err)
	}
	fmt.Println(url.CHAP.User, url)
	// Output: alice iser://[2001:db8::1]:3260/iqn.2026-01.com.example:disk/3
}
