// Package tap wraps a verbs provider, so that a test can watch or change what is posted.
package tap

import (
	"context"
	"net/netip"

	"github.com/goiser/goiser/verbs"
)

// Provider calls Posting with the requests of each Post, on the goroutine that posts them and before
// the provider reads them.
type Provider struct {
	verbs.Provider
	Posting func([]verbs.Request)
}

// Listen implements verbs.Provider.
func (p Provider) Listen(addr netip.AddrPort) (verbs.Listener, error) {
	l, err := p.Provider.Listen(addr)
	return listener{l, p}, err
}

// Resolve implements verbs.Provider.
func (p Provider) Resolve(ctx context.Context, addr netip.AddrPort) (verbs.Endpoint, error) {
	e, err := p.Provider.Resolve(ctx, addr)
	return endpoint{e, p}, err
}

type listener struct {
	verbs.Listener
	tap Provider
}

func (l listener) Accept() (verbs.Endpoint, error) {
	e, err := l.Listener.Accept()
	return endpoint{e, l.tap}, err
}

type endpoint struct {
	verbs.Endpoint
	tap Provider
}

func (e endpoint) NewQueuePair(domain verbs.Domain, config verbs.QueueConfig) (verbs.QueuePair, error) {
	qp, err := e.Endpoint.NewQueuePair(domain, config)
	return &queuePair{QueuePair: qp, tap: e.tap, chains: map[verbs.Chain][]verbs.Request{}}, err
}

type queuePair struct {
	verbs.QueuePair
	tap     Provider
	chains  map[verbs.Chain][]verbs.Request
	posting []verbs.Request
}

func (q *queuePair) Prepare(requests ...verbs.Request) (verbs.Chain, error) {
	chain, err := q.QueuePair.Prepare(requests...)
	if err == nil {
		q.chains[chain] = requests
	}
	return chain, err
}

func (q *queuePair) Post(receives []verbs.Receive, chains []verbs.Chain) error {
	q.posting = q.posting[:0]
	for _, chain := range chains {
		q.posting = append(q.posting, q.chains[chain]...)
	}
	q.tap.Posting(q.posting)
	return q.QueuePair.Post(receives, chains)
}
