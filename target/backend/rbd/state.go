//go:build ceph

package rbd

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/ceph/go-ceph/rados"
	librbd "github.com/ceph/go-ceph/rbd"
)

const (
	// stateKey is in the header's object map, and not among the image's metadata,
	// which clones inherit and only the lock's owner can change.
	stateKey     = "goiser"
	stateVersion = 1
	maxGateways  = 32
)

// state is what the gateways of an image agree on.
type state struct {
	Version  int      `json:"version"`
	Gateways []member `json:"gateways"` // by number, from 1
	Record   []byte   `json:"record,omitempty"`
}

type member struct {
	Name   string `json:"name"`
	Client uint64 `json:"client,string"` // its latest session
}

// numberOf returns the number of the gateway that has a session, or zero.
func (st *state) numberOf(client uint64) int {
	return 1 + slices.IndexFunc(st.Gateways, func(m member) bool { return m.Client == client })
}

// enroll gives a session its gateway's number, or a new one, or when none is left
// that of a gateway which is not running.
func (st *state) enroll(self member, running []uint64) error {
	absent := func(m member) bool { return m == self || !slices.Contains(running, m.Client) }
	i := slices.IndexFunc(st.Gateways, func(m member) bool { return m.Name == self.Name })
	switch {
	case i >= 0 && !absent(st.Gateways[i]):
		return errors.New("a gateway with a copy of this one's state directory serves the image: give each its own")
	case i < 0 && len(st.Gateways) < maxGateways:
		st.Gateways = append(st.Gateways, self)
		return nil
	case i < 0:
		i = slices.IndexFunc(st.Gateways, absent)
		if i < 0 {
			return fmt.Errorf("the image has %d gateways, which is the limit: stop one", maxGateways)
		}
	}
	st.Gateways[i] = self
	return nil
}

// load returns the state, and the version of the object that it was read from.
func (s *session) load() (st state, version uint64, err error) {
	s.stateMu.Lock()
	defer s.stateMu.Unlock()
	values, err := s.statePool.GetOmapValues(s.header, "", stateKey, 1)
	if err == nil {
		version, err = s.statePool.GetLastVersion()
	}
	text, stored := values[stateKey]
	if err != nil || !stored {
		return state{Version: stateVersion}, version, translate(err)
	}
	st, err = decodeState(text, s.header)
	return st, version, err
}

func decodeState(text []byte, header string) (st state, err error) {
	if err := json.Unmarshal(text, &st); err != nil || st.Version < 1 {
		return st, fmt.Errorf("the gateways' state is damaged: stop them, and remove it with `rados rmomapkey %s %s`", header, stateKey)
	}
	if st.Version > stateVersion {
		return st, fmt.Errorf("the gateways' state has version %d, and this program reads up to %d: upgrade it", st.Version, stateVersion)
	}
	return st, nil
}

// update changes the state by compare and swap.
func (s *session) update(change func(*state) error) error {
	for {
		st, version, err := s.load()
		if err != nil {
			return err
		}
		if err := change(&st); err != nil {
			return err
		}
		text, err := json.Marshal(st)
		if err != nil {
			return err
		}
		op := rados.CreateWriteOp()
		op.AssertVersion(version)
		op.SetOmap(map[string][]byte{stateKey: text})
		err = op.Operate(s.pool, s.header, rados.OperationNoFlag)
		op.Release()
		if failure, ok := errors.AsType[rados.OperationError](err); ok {
			err = translate(failure.OpError)
		}
		if !errors.Is(err, syscall.ERANGE) { // the version has moved on
			return err
		}
	}
}

// holder is the session that has the image's exclusive lock. It is zero if none has.
type holder struct {
	client  uint64
	address string
}

func (s *session) holder() (holder, error) {
	lock, err := s.pool.ListLockers(s.header, "rbd_lock")
	if err != nil || lock.NumLockers == 0 {
		return holder{}, translate(err)
	}
	client, err := strconv.ParseUint(strings.TrimPrefix(lock.Clients[0], "client."), 10, 64)
	return holder{client, lock.Addrs[0]}, err
}

// evict blocklists a holder and then breaks its lock, unless the lock is free by now.
func (s *session) evict(h holder) error {
	// librbd wants the address as it prints it, without a protocol in front.
	address := strings.TrimPrefix(strings.TrimPrefix(h.address, "v1:"), "v2:")
	// librbd blocklists too, but for an hour, which a machine can sleep through, and
	// its setting for that fails on Ceph 16. The first entry for an address stands.
	const forAYear = `{"prefix": "osd blocklist", "blocklistop": "add", "addr": %q, "expire": 31536000.0}`
	if _, _, err := s.conn.MonCommand(fmt.Appendf(nil, forAYear, address)); err != nil {
		return fmt.Errorf("cannot blocklist client.%d (%w): check that the user has the monitor capability `profile rbd`", h.client, translate(err))
	}
	if err := translate(s.image.LockBreak(librbd.LockModeExclusive, address)); err != nil && !errors.Is(err, syscall.ENOENT) {
		return fmt.Errorf("cannot break the lock of client.%d (%w): try again", h.client, err)
	}
	return nil
}
