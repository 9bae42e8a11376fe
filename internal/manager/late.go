package manager

import (
	"errors"
	"io/fs"

	"go.uber.org/zap"
)

// catchUp applies the current plan again whenever some of the overdue calls have ended, so that a
// disk whose storage answers late needs no reload. Those that end together share one change.
func (m *Manager) catchUp(overdue []*call) {
	ended := make(chan *call, len(overdue))
	for _, c := range overdue {
		m.retries.Go(func() {
			select {
			case <-c.done:
				ended <- c
			case <-m.ctx.Done():
			}
		})
	}
	m.retries.Go(func() {
		answered := map[string]bool{}
		for range overdue {
			select {
			case c := <-ended:
				if c.err == nil || c.store.Create && errors.Is(c.err, fs.ErrNotExist) {
					answered[c.store.Name] = true
				} else {
					m.log.Error("storage has answered late, with an error; correct the cause", zap.String("disk", c.store.Name), zap.Error(c.err))
				}
			case <-m.ctx.Done():
				return
			}
			for len(answered) > 0 && len(ended) == 0 {
				if !errors.Is(m.reapply(answered), errSuperseded) {
					clear(answered)
				}
			}
		}
	})
}

// reapply applies the current plan again, for the stores that have answered. It does not touch any other storage,
// because nobody has asked for a reload and an administrator may be working on it.
func (m *Manager) reapply(answered map[string]bool) error {
	ctx, release, err := m.takeTurn(m.ctx, nil)
	if err != nil {
		return err
	}
	defer release()
	report, err := m.apply(ctx, m.plan, answered, ReloadOptions{})
	switch {
	case err != nil && ctx.Err() == nil:
		m.log.Error("storage has come right, and cannot be served; correct the cause, and reload", zap.Error(err))
	case len(report.Changes) > 0:
		m.log.Info("storage has come right, and is served now", zap.Strings("changes", report.Changes))
	}
	return err
}
