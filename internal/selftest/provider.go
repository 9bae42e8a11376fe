package selftest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/goiser/goiser/verbs"
)

var errCut = errors.New("the self-test cut the connection")

// privateProvider makes connections only with itself, and can cut them.
//
// Its listeners are on the fabric, where any host could reach them. So each of its connection requests
// carries a random token in its private data, and a request without that token is rejected.
type privateProvider struct {
	verbs.Provider
	token []byte
	// Setting one of these makes the next Poll at that end fail, so that the end disconnects.
	cutInitiator, cutTarget atomic.Bool
}

func newPrivateProvider(provider verbs.Provider) *privateProvider {
	return &privateProvider{Provider: provider, token: []byte(rand.Text())}
}

func (p *privateProvider) Resolve(ctx context.Context, addr netip.AddrPort) (verbs.Endpoint, error) {
	endpoint, err := p.Provider.Resolve(ctx, addr)
	if err != nil {
		return nil, err
	}
	return privateEndpoint{Endpoint: endpoint, token: p.token, cut: &p.cutInitiator}, nil
}

func (p *privateProvider) Listen(addr netip.AddrPort) (verbs.Listener, error) {
	listener, err := p.Provider.Listen(addr)
	if err != nil {
		return nil, err
	}
	return privateListener{listener, p}, nil
}

type privateListener struct {
	verbs.Listener
	provider *privateProvider
}

func (l privateListener) Accept() (verbs.Endpoint, error) {
	for {
		endpoint, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if bytes.Contains(endpoint.Peer().PrivateData, l.provider.token) {
			return privateEndpoint{Endpoint: endpoint, cut: &l.provider.cutTarget}, nil
		}
		_ = endpoint.Close() // Rejects the request.
	}
}

type privateEndpoint struct {
	verbs.Endpoint
	token []byte // Nil at the accepting end.
	cut   *atomic.Bool
}

func (e privateEndpoint) Establish(ctx context.Context, offer verbs.Offer) error {
	offer.PrivateData = slices.Concat(offer.PrivateData, e.token)
	return e.Endpoint.Establish(ctx, offer)
}

func (e privateEndpoint) NewQueuePair(domain verbs.Domain, config verbs.QueueConfig) (verbs.QueuePair, error) {
	qp, err := e.Endpoint.NewQueuePair(domain, config)
	if err != nil {
		return nil, err
	}
	return cuttableQueuePair{qp, e.cut}, nil
}

type cuttableQueuePair struct {
	verbs.QueuePair
	cut *atomic.Bool
}

func (q cuttableQueuePair) Poll() ([]verbs.Completion, error) {
	if q.cut.Load() && q.cut.Swap(false) {
		return nil, errCut
	}
	return q.QueuePair.Poll()
}
