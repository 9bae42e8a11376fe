package selftest

import (
	"context"
	"fmt"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

// speedLoad keeps depth requests of one kind in flight. Their data is not checked.
type speedLoad struct {
	name        string
	op          initiator.Op
	size, depth int
}

func speedLoads() []speedLoad {
	return []speedLoad{
		{"reads", initiator.OpRead, 4 << 10, 32},
		{"writes", initiator.OpWrite, 4 << 10, 32},
		{"reads", initiator.OpRead, 256 << 10, loadDepth()},
		{"writes", initiator.OpWrite, 256 << 10, loadDepth()},
	}
}

func (s setup) measure(ctx context.Context, load speedLoad, duration time.Duration, step *Step) error {
	return s.withSession(ctx, load.size*load.depth, step, func(session *session) error {
		queue, began := session.queue, time.Now()
		for offset := 0; offset < load.size*load.depth; offset += load.size {
			queue.Submit(&initiator.Request{Op: load.op, Offset: int64(offset), Data: queue.Memory()[offset:][:load.size]})
		}
		ctx, cancel := context.WithTimeout(ctx, duration+waitTimeout)
		defer cancel()
		done := 0
		for busy := load.depth; busy > 0; {
			finished, err := queue.Wait(ctx)
			if err != nil {
				return fmt.Errorf("%d requests did not finish: %w", busy, err)
			}
			again := time.Since(began) < duration
			for _, r := range finished {
				if r.Err != nil {
					return r.Err
				}
				done++
				if again {
					queue.Submit(r)
				} else {
					busy--
				}
			}
		}
		step.IOPS = float64(done) / time.Since(began).Seconds()
		step.BytesPerSecond = step.IOPS * float64(load.size)
		step.Detail = fmt.Sprintf("%v %s at depth %d: %.0f IOPS, %s/s",
			cli.Size(load.size), load.name, load.depth, step.IOPS, cli.Size(step.BytesPerSecond).Rounded())
		return session.undisturbed()
	})
}
