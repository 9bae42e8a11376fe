package main

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

// errTooLong is a destination's answer to a stream that goes past its end.
var errTooLong = errors.New("the source is larger than the destination")

// copier is one run of copy. On each side either the remote or the local end is set.
type copier struct {
	connection
	offset, length     cli.Size
	verify, writeZeros bool

	grid                 grid
	fromRemote, toRemote *remote
	fromLocal, toLocal   *local
}

func copyCommand() *cobra.Command {
	var c copier
	cmd := &cobra.Command{
		Use:   "copy SRC DST",
		Short: "Copy to or from a remote disk",
		Long: `Copy to or from a remote disk.

SRC and DST are each a URL, a file, a block device, or - for standard input or output. Bytes of a
disk outside the copy keep their content, even within a block. A file is replaced only once its copy
is complete. Holes and runs of zeros are zeroed remotely, and become holes in a file. When copy
succeeds the data is durable, unless it went to standard output.`,
		Example: `  iser-init copy --verify disk.img iser+tcp://host/iqn.2026-01.com.example:disk/0
  iser-init copy --length 1G iser+tcp://host/iqn.2026-01.com.example:disk/0 - | sha256sum`,
		Args: cli.Args("SRC", "DST"),
		RunE: func(cmd *cobra.Command, args []string) error {
			c.grid = grid{offset: int64(c.offset), length: unknownSize}
			if cmd.Flags().Changed("length") {
				c.grid.length = int64(c.length)
			}
			defer c.close()
			if err := c.open(cmd.Context(), args[0], args[1]); err != nil {
				return err
			}
			return c.run(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.Var(&c.offset, "offset", "start at this byte of the remote disk, or of both")
	flags.Var(&c.length, "length", "copy this many bytes (default: to the end of the source)")
	flags.BoolVar(&c.verify, "verify", false, "read the destination back afterwards, and compare")
	flags.BoolVar(&c.writeZeros, "write-zeros", false, "write zeros as data, so that the destination is fully allocated")
	c.addFlags(cmd, oneShotPatience)
	return cmd
}

// open opens both ends, and refuses whatever can be known to fail before anything is written.
func (c *copier) open(ctx context.Context, from, to string) error {
	options, err := c.options()
	if err != nil {
		return err
	}
	fromURL, toURL := urlStart.MatchString(from), urlStart.MatchString(to)
	switch {
	case from == "" || to == "":
		return cli.Usagef("SRC or DST is empty; name a URL, a file or -")
	case c.offset != 0 && !fromURL && !toURL:
		return cli.Usagef("--offset is a place on a remote disk, and neither side is a URL")
	}

	if fromURL {
		reading := options
		if toURL {
			// With one ISID the two sessions could evict each other. The writer has more use for it.
			reading.ISID = isid{}
		}
		c.fromRemote, err = openRemote(ctx, from, reading)
	} else {
		c.fromLocal, err = openLocalSource(from)
	}
	if err != nil {
		return err
	}
	if err := c.measureSource(); err != nil {
		return err
	}
	if toURL {
		c.toRemote, err = openRemote(ctx, to, options)
	} else {
		c.toLocal, err = openLocalDestination(to)
	}
	if err != nil {
		return err
	}
	return c.checkDestination()
}

func (c *copier) measureSource() error {
	name, size, err := c.extent(c.fromRemote, c.fromLocal)
	switch {
	case err != nil:
		return err
	case c.grid.length == unknownSize:
		c.grid.length = size
	case size != unknownSize && c.grid.length > size:
		return fmt.Errorf("--length is %v, but %s has only %v to copy; shorten it", c.length, name, cli.Size(size))
	}
	return nil
}

func (c *copier) checkDestination() error {
	name, room, err := c.extent(c.toRemote, c.toLocal)
	switch {
	case err != nil:
		return err
	case c.toRemote != nil && c.toRemote.Info().ReadOnly:
		return fmt.Errorf("cannot write %s: %w; have the target serve it writable", name, initiator.ErrReadOnly)
	case room != unknownSize && c.grid.length > room:
		return fmt.Errorf("%w: it has %d bytes, and %s has room for %d; use a larger disk, or --length to copy a part",
			errTooLong, c.grid.length, name, room)
	case c.verify && c.toLocal != nil && c.toLocal.stream:
		return cli.Usagef("--verify cannot read %s back; copy to a file", name)
	}
	c.grid.holes = !c.writeZeros && (c.toRemote != nil && c.toRemote.Info().WriteSame || c.toLocal != nil && c.toLocal.replacement != nil)
	return nil
}

// extent returns a side's name, and its size from where the copy starts.
func (c *copier) extent(r *remote, l *local) (name string, size int64, err error) {
	switch {
	case l != nil:
		return l.name, l.size, nil
	case c.grid.offset > r.size:
		return "", 0, fmt.Errorf("--offset %v is past the end of %s, which has %v", c.offset, r.name, cli.Size(r.size))
	}
	return r.name, r.size - c.grid.offset, nil
}

func (c *copier) run(ctx context.Context) error {
	name, room, _ := c.extent(c.toRemote, c.toLocal)
	p := &pipeline{holes: c.grid.holes}
	p.source.end, p.source.mayHang = c.reader(c.fromRemote, c.fromLocal), c.fromLocal != nil && c.fromLocal.stream
	if c.toRemote != nil {
		p.destination.end = &remoteWriter{remote: c.toRemote, grid: c.grid}
	} else {
		p.destination.end, p.destination.mayHang = &localWriter{c.toLocal, newSleeper()}, c.toLocal.stream
	}
	sums := digest{seed: maphash.MakeSeed()}
	if c.verify {
		p.inspect = sums.record
	}

	err := runWithProgress(ctx, p, "copying", c.grid.length)
	copied := p.moved.Load()
	if l := c.fromLocal; l != nil && !l.stream {
		_, _ = l.Seek(l.base+copied, io.SeekStart) // Standard input may have a next reader.
	}
	switch {
	case errors.Is(err, errTooLong):
		return fmt.Errorf("%w: %s has room for %d bytes and is now partly overwritten; use a larger disk, or --length to copy a part", err, name, room)
	case err != nil:
		return err
	case copied < c.grid.length:
		return fmt.Errorf("%s ended after %d bytes, short of --length %v; the copy is incomplete", c.fromLocal.name, copied, c.length)
	case c.toRemote != nil:
		err = c.toRemote.await(ctx, initiator.OpFlush, 0, nil)
	default:
		err = c.toLocal.flush(copied)
	}

	if err == nil && c.verify {
		c.grid.length = copied
		p = &pipeline{}
		p.source.end, p.destination.end = c.reader(c.toRemote, c.toLocal), &comparer{&sums, newSleeper(), name}
		err = runWithProgress(ctx, p, "verifying", copied)
	}
	if err == nil && c.toLocal != nil {
		err = c.toLocal.commit()
	}
	return err
}

func (c *copier) reader(r *remote, l *local) end {
	switch {
	case r != nil:
		return &remoteReader{r, c.grid}
	case c.toRemote != nil && !l.stream:
		return &localReader{l, newSleeper(), c.grid, c.toRemote.Memory()}
	}
	return &localReader{l, newSleeper(), c.grid, make([]byte, ringLength*cellSize)}
}

func (c *copier) close() {
	for _, l := range []*local{c.fromLocal, c.toLocal} {
		if l != nil {
			l.close()
		}
	}
	for _, r := range []*remote{c.fromRemote, c.toRemote} {
		if r != nil {
			_ = r.Close() // The outcome is known by now.
		}
	}
}
