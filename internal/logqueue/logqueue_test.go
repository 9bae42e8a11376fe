package logqueue

import (
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
)

func TestEntryIsOutBeforeItsCallerGoesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, seen := observer.New(zap.InfoLevel)
		log := Wrap(Wrap(zap.New(core)).With(zap.String("disk", "a")))
		log.Debug("too low")
		log.Info("first", zap.Int("n", 1))
		if all := seen.All(); len(all) != 1 || len(all[0].ContextMap()) != 2 {
			t.Errorf("the log has %v", all)
		}
	})
}

func TestUnreadLogCostsOneWaitAndReportsItsLosses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, seen := observer.New(zap.InfoLevel)
		read := make(chan struct{})
		log := Wrap(zap.New(core, zap.Hooks(func(zapcore.Entry) error {
			<-read
			return nil
		})))
		const surplus = 7
		began := time.Now()
		for range 1 + capacity + surplus {
			log.Info("entry")
		}
		if waited := time.Since(began); waited != timeout {
			t.Errorf("the callers waited for %v", waited)
		}
		close(read)
		synctest.Wait()
		all := seen.All()
		if last := all[len(all)-1]; len(all) != capacity+2 || last.ContextMap()["entries"] != int64(surplus) {
			t.Errorf("the log has %d entries, and ends with %v", len(all), last)
		}
	})
}
