package initiator

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

// Forever is a timeout that never expires.
const Forever time.Duration = math.MaxInt64

// Options configure a connection. The zero value of each field is its default.
type Options struct {
	// InitiatorName defaults to DefaultName("").
	InitiatorName string
	// ISID tells this session from the initiator's others, and is random by default. Store one from
	// [NewISID] if a registration, or writes in flight, must be taken over by a later process. The
	// ISIDs of further sessions derive from it and from their place in Paths.
	ISID [6]byte
	// CHAP and TargetCHAP serve where a URL has no credentials. They default to libiscsi's variables
	// LIBISCSI_CHAP_USERNAME, _PASSWORD, _TARGET_USERNAME and _TARGET_PASSWORD.
	CHAP, TargetCHAP Credentials
	// RenewCHAP, if set, is called before each login to a disk, and what it returns replaces CHAP and
	// TargetCHAP, so that secrets can change while the disk is open. A zero value changes nothing. If
	// the call fails or is slow, or the login with its result fails, the credentials that worked last
	// are used. Several goroutines may call it at once.
	RenewCHAP func() (chap, targetCHAP Credentials, err error) `json:"-"`

	// Depth is how many commands each session may have in flight: 32 by default, and at most 1024.
	Depth int
	// Registration is how iSER opens buffers to the target.
	Registration regpool.Strategy
	// Polling is how the RDMA device of an iser:// URL is polled. The default suits each device.
	Polling ibv.Polling
	// Provider replaces the verbs provider of iser:// and iser+tcp:// URLs.
	Provider verbs.Provider

	// Paths are more URLs of the same disk. The first URL with an active path carries the I/O or, if there is
	// none, the first with a non-optimized one.
	Paths []string
	// Sessions is how many sessions share the I/O of each URL: 1 by default.
	Sessions int

	// FailAfter is how long I/O waits for a working path, or is retried: 2 minutes by default.
	FailAfter time.Duration
	// FenceAfter matters when a session is lost with writes in flight, and the target offers no way to end
	// them. I/O then waits this long, after which those writes are assumed to have expired: 1 minute by
	// default.
	FenceAfter time.Duration
	// PingInterval is the silence after which a session is pinged, and the time that it has to
	// answer: 5 seconds by default, and 2 with Paths.
	PingInterval time.Duration
	// CommandTimeout is when a command is aborted and sent again: 30 seconds by default.
	CommandTimeout time.Duration
	// LoginTimeout bounds connecting and logging in: 30 seconds by default.
	LoginTimeout time.Duration

	// Timestamps fills in each request's [Times].
	Timestamps bool
	// Logger records paths that fail and return. By default nothing is logged.
	Logger *zap.Logger
}

const (
	defaultDepth          = 32
	defaultFailAfter      = 2 * time.Minute
	defaultFenceAfter     = time.Minute
	defaultPingInterval   = 5 * time.Second
	multipathPingInterval = 2 * time.Second
	defaultCommandTimeout = 30 * time.Second
	defaultLoginTimeout   = 30 * time.Second

	maxSessions = 64
)

// complete checks the options and fills in the defaults.
func (o *Options) complete() (err error) {
	o.Depth, o.Sessions = cmp.Or(o.Depth, defaultDepth), cmp.Or(o.Sessions, 1)
	switch {
	case o.Depth < 0 || o.Depth > iscsi.MaxCommands:
		return fmt.Errorf("a depth of %d is out of range; use 1 to %d", o.Depth, iscsi.MaxCommands)
	case o.Sessions < 0 || o.Sessions > maxSessions/(1+len(o.Paths)):
		return fmt.Errorf("%d sessions on each of %d paths are out of range; use 1 to %d in all", o.Sessions, 1+len(o.Paths), maxSessions)
	case min(o.FailAfter, o.FenceAfter, o.PingInterval, o.CommandTimeout, o.LoginTimeout) < 0:
		return errors.New("a time limit is negative; use zero for the default")
	}
	if o.Registration, err = regpool.ParseStrategy(string(o.Registration)); err != nil {
		return err
	}
	if o.Polling, err = ibv.ParsePolling(string(o.Polling)); err != nil {
		return err
	}
	if o.InitiatorName == "" {
		if o.InitiatorName, err = DefaultName(""); err != nil {
			return err
		}
	}
	if err := iscsi.CheckName(o.InitiatorName); err != nil {
		return fmt.Errorf("bad initiator name: %w", err)
	}
	if len(o.Paths) > 0 {
		o.PingInterval = cmp.Or(o.PingInterval, multipathPingInterval)
	}
	o.PingInterval = cmp.Or(o.PingInterval, defaultPingInterval)
	o.FailAfter = cmp.Or(o.FailAfter, defaultFailAfter)
	o.FenceAfter = cmp.Or(o.FenceAfter, defaultFenceAfter)
	o.CommandTimeout = cmp.Or(o.CommandTimeout, defaultCommandTimeout)
	o.LoginTimeout = cmp.Or(o.LoginTimeout, defaultLoginTimeout)
	o.Logger = cmp.Or(o.Logger, zap.NewNop())
	return nil
}

// resolve parses a URL, and takes the credentials that it lacks from the options or the environment.
func (o *Options) resolve(text string) (URL, error) {
	u, err := ParseURL(text)
	if err != nil {
		return URL{}, err
	}
	u.CHAP = firstCredentials(u.CHAP, o.CHAP, fromEnvironment("LIBISCSI_CHAP_"))
	u.TargetCHAP = firstCredentials(u.TargetCHAP, o.TargetCHAP, fromEnvironment("LIBISCSI_CHAP_TARGET_"))
	return u, iscsi.CheckCredentials(u.CHAP, u.TargetCHAP)
}

func fromEnvironment(prefix string) Credentials {
	return Credentials{User: os.Getenv(prefix + "USERNAME"), Secret: os.Getenv(prefix + "PASSWORD")}
}

// firstCredentials takes the first user and the first secret, but never another user's secret.
func firstCredentials(sources ...Credentials) (c Credentials) {
	for _, source := range sources {
		c.User = cmp.Or(c.User, source.User)
		if source.User == "" || source.User == c.User {
			c.Secret = cmp.Or(c.Secret, source.Secret)
		}
	}
	return c
}
