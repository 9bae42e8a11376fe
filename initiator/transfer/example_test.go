package transfer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/goiser/goiser/initiator/transfer"
)

func ExampleCopy() {
	disk := transfer.Disk("iser+tcp://127.0.0.1/iqn.2026-01.com.example:disk/0")
	err := transfer.Copy(context.Background(), disk, transfer.Path("backup.img"), transfer.Options{
		Verify:   true,
		Progress: func(p transfer.Progress) { fmt.Println(p.Phase, p.Done, "of", p.Total) },
	})
	if err != nil {
		log.Fatal(err)
	}
}
