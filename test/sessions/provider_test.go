package sessions

import (
	"errors"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

// card is a provider that counts its queue pairs, and can fail to destroy them.
type card struct {
	verbs.Provider
	destroyError error
	queuePairs   atomic.Int32
}

type (
	cardListener struct {
		verbs.Listener
		card *card
	}
	cardEndpoint struct {
		verbs.Endpoint
		card *card
	}
	cardQueuePair struct {
		verbs.QueuePair
		card *card
	}
)

func (c *card) Listen(addr netip.AddrPort) (verbs.Listener, error) {
	l, err := c.Provider.Listen(addr)
	return cardListener{l, c}, err
}

func (l cardListener) Accept() (verbs.Endpoint, error) {
	e, err := l.Listener.Accept()
	return cardEndpoint{e, l.card}, err
}

func (e cardEndpoint) NewQueuePair(domain verbs.Domain, config verbs.QueueConfig) (verbs.QueuePair, error) {
	e.card.queuePairs.Add(1)
	qp, err := e.Endpoint.NewQueuePair(domain, config)
	return cardQueuePair{qp, e.card}, err
}

func (q cardQueuePair) Close() error { return errors.Join(q.QueuePair.Close(), q.card.destroyError) }

func onCard(c *card, address string, disk target.Disk) target.Config {
	c.Provider = iwarp.New(iwarp.Options{})
	config := configOf(disk)
	config.Portals = []target.Portal{{Address: address, Transports: []target.Transport{target.ISER}, Provider: c}}
	return config
}

func TestReloadChangesAPortalsProvider(t *testing.T) {
	first, second, address, disk := new(card), new(card), rig.FreeAddress(t), target.Disk{Backend: memory(t, mib)}
	s := rig.ServeStateless(t, onCard(first, address, disk))
	earlier := rig.Dial(t, s.URL("iser+tcp", 0), initiator.Options{})
	changes, err := s.Reload(onCard(second, address, disk))
	if err != nil || len(changes) != 1 || !strings.HasPrefix(changes[0], "changed portal") {
		t.Fatalf("the reload changed %q, %v", changes, err)
	}
	for _, disk := range []*initiator.Disk{earlier, rig.Dial(t, s.URL("iser+tcp", 0), initiator.Options{})} {
		_, err := disk.ReadAt(make([]byte, block), 0)
		rig.Check(t, err)
	}
	if first.queuePairs.Load() != 1 || second.queuePairs.Load() != 1 {
		t.Errorf("the providers have %d and %d connections", first.queuePairs.Load(), second.queuePairs.Load())
	}
}

func TestBuffersOfAQueuePairThatSurvivesAreNotLentAgain(t *testing.T) {
	for _, c := range []struct {
		destroyError error
		lent         int
	}{{nil, 0}, {errors.New("the device keeps the queue pair"), mib}} {
		disk := &rig.Stallable{Backend: memory(t, mib)}
		s := rig.ServeStateless(t, onCard(&card{destroyError: c.destroyError}, "127.0.0.1:0", target.Disk{Backend: disk}))
		q, err := initiator.OpenQueue(t.Context(), s.URL("iser+tcp", 0), mib, rig.Options(t, initiator.Options{}))
		rig.Check(t, err)
		resume := disk.Stall(t)
		q.Submit(&initiator.Request{Op: initiator.OpRead, Data: q.Memory()[:mib]})
		rig.Eventually(t, "the read reaches the backend", func() bool { q.Poll(); return disk.Waiting() > 0 })
		q.Abort()
		q.Close()
		rig.Eventually(t, "the session is gone", func() bool { return s.Status().Connections == 0 })
		resume()
		_, err = s.Reload(target.Config{Portals: s.Config.Portals}) // It waits for the read.
		rig.Check(t, err)
		rig.Eventually(t, "the buffer is back only if the queue pair is gone", func() bool { return s.Status().BuffersLent == c.lent })
		if logged := strings.Contains(s.Log.String(), "will not be used again"); logged != (c.lent > 0) {
			t.Errorf("with the error %v, the log is:\n%s", c.destroyError, s.Log)
		}
	}
}
