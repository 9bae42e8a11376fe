package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// runWithProgress runs a pipeline, under a progress bar if someone is watching.
func runWithProgress(ctx context.Context, p *pipeline, action string, total int64) error {
	if total == 0 || !term.IsTerminal(unix.Stderr) {
		return p.run(ctx)
	}
	bar := progressbar.NewOptions64(total, progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetDescription(action),
		progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(),
		progressbar.OptionSetWidth(20), progressbar.OptionSetSpinnerChangeInterval(0))
	defer fmt.Fprintln(os.Stderr)
	ticker := time.NewTicker(200 * time.Millisecond)
	defer ticker.Stop()
	result := make(chan error)
	go func() { result <- p.run(ctx) }()
	for {
		select {
		case <-ticker.C:
			_ = bar.Set64(p.moved.Load())
		case err := <-result:
			_ = bar.Set64(p.moved.Load())
			return err
		}
	}
}
