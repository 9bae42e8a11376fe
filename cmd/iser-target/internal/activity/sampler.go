package activity

import (
	"context"
	"strings"
	"time"

	"github.com/goiser/goiser/internal/apiserver"
	"github.com/goiser/goiser/target/api"
)

// Frame is what top shows for one interval.
type Frame struct {
	Time     time.Time `json:"time"`
	Sessions int       `json:"sessions"`
	Disks    []Named   `json:"disks"`
	Hosts    []Named   `json:"hosts"`
}

// SortKey returns the measure called iops, throughput or latency, or nil for any other name.
func SortKey(name string) func(Rates) float64 {
	switch strings.ToLower(name) {
	case "iops":
		return Rates.IOPS
	case "throughput":
		return Rates.Throughput
	case "latency":
		return func(a Rates) float64 { return a.Mean.Seconds() }
	}
	return nil
}

// Sampler makes frames out of a server's successive statuses.
type Sampler struct {
	client   *api.Client
	interval time.Duration
	measure  func(Rates) float64

	last apiserver.Status
	at   time.Time
}

// NewSampler takes the first status, from which the first frame is measured.
func NewSampler(ctx context.Context, client *api.Client, interval time.Duration, measure func(Rates) float64) (*Sampler, error) {
	s := &Sampler{client: client, interval: interval, measure: measure}
	return s, s.ask(ctx)
}

func (s *Sampler) ask(ctx context.Context) error {
	asked := time.Now() // The server reads its counters first, and a long answer takes time after that.
	status, err := AskStatus(ctx, s.client, statusTimeout)
	if err != nil {
		return err
	}
	s.last, s.at = status, asked
	return nil
}

// Next waits for an interval, and returns what has happened since the last status.
func (s *Sampler) Next(ctx context.Context) (Frame, error) {
	select {
	case <-time.After(s.interval):
	case <-ctx.Done():
		return Frame{}, ctx.Err()
	}
	before, began := s.last, s.at
	if err := s.ask(ctx); err != nil {
		return Frame{}, err
	}
	if !s.last.Started.Equal(before.Started) { // The server has restarted, and its counters with it.
		return s.Next(ctx)
	}
	elapsed := s.at.Sub(began)
	f := Frame{
		Time: s.at, Sessions: len(s.last.Sessions),
		Disks: diskActivity(before.Status, s.last.Status, elapsed), Hosts: hostActivity(before.Status, s.last.Status, elapsed),
	}
	sortActivity(f.Disks, s.measure)
	sortActivity(f.Hosts, s.measure)
	return f, nil
}
