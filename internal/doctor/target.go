package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/verbs"
)

// login tries, once, what the URL asks for: a session to a disk, or discovery.
func (d *doctor) login() {
	switch {
	case d.text == "" || d.disk != nil || d.targets > 0 || d.loginErr != nil:
	case d.url.LUN != initiator.NoLUN:
		d.disk, d.loginErr = initiator.Dial(d.ctx, d.text, d.options)
	default:
		var targets []initiator.Target
		targets, d.loginErr = Discover(d.ctx, d.url, d.text, d.options)
		d.targets = len(targets)
	}
}

func (d *doctor) checkListener() (string, error) {
	d.login()
	for _, absent := range []error{initiator.ErrRefused, initiator.ErrTCPOnly, initiator.ErrTimeout, verbs.ErrRefused, verbs.ErrNoDevice, context.Canceled} {
		if errors.Is(d.loginErr, absent) {
			return "", d.loginErr
		}
	}
	if failure, ok := errors.AsType[*net.OpError](d.loginErr); ok && failure.Op == "dial" {
		return "", d.loginErr
	}
	return fmt.Sprintf("%s takes connections", d.url.Address()), nil
}

func (d *doctor) checkLogin() (string, error) {
	if d.disk == nil {
		return fmt.Sprintf("as %s, for discovery; targets on offer: %d", d.options.InitiatorName, d.targets), d.loginErr
	}
	info := d.disk.Info()
	return fmt.Sprintf("as %s; LUN %d is a %s of %s", info.InitiatorName, info.LUN,
		strings.TrimSpace(info.Vendor+" "+info.Product), cli.Size(info.Size).Rounded()), nil
}

// checkRead reads enough to fill many packets, which a login does not.
func (d *doctor) checkRead() (string, error) {
	data := make([]byte, min(64<<10, d.disk.Size()))
	ctx, cancel := context.WithTimeout(d.ctx, d.options.LoginTimeout)
	defer cancel()
	start := time.Now()
	_, err := d.disk.ReadAtContext(ctx, data, 0)
	if errors.Is(err, initiator.ErrTimeout) || errors.Is(err, context.DeadlineExceeded) {
		return "", errors.New("the login worked but no data came; check the target's storage, and that every hop has the same MTU")
	}
	return fmt.Sprintf("%v in %v", cli.Size(len(data)), time.Since(start).Round(time.Microsecond)), err
}

// Discover is [initiator.Discover] that treats an empty answer as a failure, as iscsiadm does, and says what
// to check. The url is what text parses to.
func Discover(ctx context.Context, url initiator.URL, text string, options initiator.Options) ([]initiator.Target, error) {
	targets, err := initiator.Discover(ctx, text, options)
	if err == nil && len(targets) == 0 {
		err = fmt.Errorf("%s offers no target to %s; check that its access rules admit this name and address", url.Address(), options.InitiatorName)
	}
	return targets, err
}
