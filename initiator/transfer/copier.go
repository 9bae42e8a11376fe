package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/bytesize"
)

const progressInterval = 200 * time.Millisecond

// side is an end that has been opened. Exactly one of its fields is set.
type side struct {
	remote *remote
	local  *local
}

func (s side) name() string {
	if s.local != nil {
		return s.local.name
	}
	return s.remote.url.String()
}

func (s side) isStream() bool { return s.local != nil && s.local.stream }

// takesHoles reports whether a destination can zero a range without being sent zeros.
func (s side) takesHoles() bool {
	if s.local != nil {
		return !s.local.stream
	}
	info := s.remote.Info()
	return info.WriteSame || info.UnmappedReadsZeros
}

// copier is one copy. It runs as a few passes, each of which is a pipeline over a part of the bytes.
type copier struct {
	Options
	log      *zap.Logger
	from, to side
	slots    int
	length   int64 // It is unknownSize until a stream has ended.
}

func (c *copier) run(ctx context.Context) error {
	offload, err := c.findOffload(ctx)
	if err != nil {
		return err
	}
	var sums *checksums
	if offload != nil {
		err = c.copyOnTarget(ctx, offload)
	} else {
		if c.Verify {
			sums = newChecksums()
		}
		err = c.copyAll(ctx, sums)
	}
	if err != nil {
		return err
	}
	if c.to.remote != nil {
		err = c.to.remote.runExtra(ctx, initiator.Request{Op: initiator.OpFlush})
	} else {
		err = c.to.local.flush(c.length)
	}
	if err == nil && c.Verify {
		err = c.verify(ctx, sums)
	}
	if err == nil && c.to.local != nil {
		err = c.to.local.commit()
	}
	return err
}

// copyAll moves every byte through this process, and records the length of a stream once that is known.
func (c *copier) copyAll(ctx context.Context, sums *checksums) error {
	copied, err := c.copyRange(ctx, 0, c.length, sums)
	if l := c.from.local; l != nil && !l.stream {
		_, _ = l.Seek(l.base+copied, io.SeekStart) // Standard input may have a next reader.
	}
	switch {
	case errors.Is(err, ErrTooLong):
		room, _ := c.room(c.to)
		return fmt.Errorf("%w: %s has room for %d bytes and is now partly overwritten", err, c.to.name(), room)
	case err != nil:
		return err
	case copied < c.length:
		return &OptionError{"Length", fmt.Sprintf("is %s, but %s ended after %d bytes; the copy is incomplete",
			bytesize.Exact(c.length), c.from.name(), copied)}
	}
	c.length = copied
	return nil
}

// copyRange moves a part of the copy through this process, and returns the position that it reached.
func (c *copier) copyRange(ctx context.Context, start, end int64, sums *checksums) (int64, error) {
	g := grid{offset: c.Offset, end: end, holes: !c.WriteZeros && c.to.takesHoles()}
	p := &pipeline{slots: c.slots, start: start, holes: g.holes, checksums: sums}
	p.source.worker, p.source.mayHang = c.reader(c.from, g), c.from.isStream()
	if c.to.remote != nil {
		p.destination.worker = c.to.remote.writer(g)
	} else {
		p.destination.worker, p.destination.mayHang = &localWriter{local: c.to.local, sleeper: newSleeper()}, c.to.isStream()
	}
	err := c.watch(ctx, p, c.copying)
	return p.reached.Load(), err
}

func (c *copier) copying(position int64) Progress { return Progress{Copying, position, c.length} }

func (c *copier) reader(s side, g grid) worker {
	switch {
	case s.remote != nil:
		return &remoteReader{s.remote, g, s.remote.holeMap()}
	case c.to.remote != nil && !s.local.stream:
		return &localReader{s.local, newSleeper(), g, c.to.remote.Memory()}
	}
	return &localReader{s.local, newSleeper(), g, make([]byte, c.slots*cellSize)}
}

// verify compares the destination with the checksums of the source. If the target did the copying
// there are none yet, and the first half of the work is to read the source.
func (c *copier) verify(ctx context.Context, sums *checksums) error {
	g := grid{offset: c.Offset, end: c.length, holes: true}
	progress := func(position int64) Progress { return Progress{Verifying, position, c.length} }
	if sums == nil {
		sums = newChecksums()
		p := &pipeline{slots: c.slots, checksums: sums}
		p.source.worker, p.destination.worker = c.reader(c.from, g), idleDisk{c.to.remote}
		firstHalf := func(position int64) Progress { return Progress{Verifying, position / 2, c.length} }
		if err := c.watch(ctx, p, firstHalf); err != nil {
			return err
		}
		progress = func(position int64) Progress { return Progress{Verifying, position + (c.length-position)/2, c.length} }
	}
	p := &pipeline{slots: c.slots}
	p.source.worker, p.destination.worker = c.reader(c.to, g), &comparer{checksums: sums, sleeper: newSleeper(), name: c.to.name()}
	return c.watch(ctx, p, progress)
}

// watch runs a pipeline, and meanwhile reports the progress that its position stands for.
func (c *copier) watch(ctx context.Context, p *pipeline, progress func(position int64) Progress) error {
	p.reached.Store(p.start)
	if c.Progress == nil {
		return p.run(ctx)
	}
	ticker := time.NewTicker(progressInterval)
	defer ticker.Stop()
	result := make(chan error, 1)
	go func() { result <- p.run(ctx) }()
	for {
		select {
		case <-ticker.C:
			c.Progress(progress(p.reached.Load()))
		case err := <-result:
			c.Progress(progress(p.reached.Load()))
			return err
		}
	}
}
