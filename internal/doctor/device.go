package doctor

import (
	"errors"
	"fmt"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

func (d *doctor) checkLibrary() (found string, err error) {
	d.provider, err = ibv.New(ibv.Options{Polling: d.options.Polling})
	return "libibverbs can open a device", err
}

func (d *doctor) checkLockedMemory() (string, error) {
	const usual = 8 << 20
	d.login() // A real login shows best whether the limit is enough.
	if errors.Is(d.loginErr, verbs.ErrLockedMemory) {
		return "", d.loginErr
	}
	switch limit := cli.Size(arena.LockLimit()); {
	case limit == arena.Unlimited:
		return "unlimited", nil
	case limit < usual:
		return "", warning(fmt.Sprintf("%v is less than the 8 MiB that the defaults are made for; raise it with `ulimit -l`, or LimitMEMLOCK= in a systemd unit", limit))
	default:
		return limit.String(), nil
	}
}

func (d *doctor) checkPlan() (string, error) {
	plan, err := regpool.PlanFor(d.endpoint.Device(), regpool.Needs{
		Role: regpool.Initiator, Commands: d.options.Depth, Strategy: d.options.Registration, LockedMemory: arena.LockLimit(),
	})
	if err != nil {
		return "", err
	}
	d.strategy = plan.Strategy
	if d.disk != nil {
		return d.sessionPlan()
	}
	return describePlan(initiator.Info{Device: d.endpoint.Device().Name(), Registration: plan.Strategy, Depth: plan.Commands, MaxTransfer: plan.Chunk, Plan: initiator.Plan{
		RequestsPerCommand: plan.RequestsPerCommand, SendQueue: plan.Sends, ReceiveQueue: plan.Receives, ShortOfMemory: plan.ShortOfMemory,
	}})
}

func (d *doctor) sessionPlan() (string, error) { return describePlan(d.disk.Info()) }

func describePlan(info initiator.Info) (string, error) {
	found := fmt.Sprintf("%s: %d commands of %d work requests; send queue %d, receive queue %d; %s registration, up to %s under one key",
		info.Device, info.Depth, info.Plan.RequestsPerCommand, info.Plan.SendQueue, info.Plan.ReceiveQueue, info.Registration, cli.Size(info.MaxTransfer).Rounded())
	if info.Plan.ShortOfMemory {
		return "", warning(found + "; cut down to fit locked memory")
	}
	return found, nil
}

// checkRegistration says what the plan's strategy costs, and what it lets the target reach.
func (d *doctor) checkRegistration() (string, error) {
	const (
		perCommandCost = "each I/O pins its pages and makes two system calls"
		staticRisk     = "lets the target read and write all of the session's buffers at any time"
	)
	switch d.strategy {
	case regpool.Window:
		return "a type 2 memory window opens each command's buffer, with no system call", nil
	case regpool.Type1Window:
		return "a type 1 memory window opens each command's buffer, with no system call", nil
	case regpool.Static:
		return "", warning("static registration " + staticRisk)
	}
	why := "as asked"
	if d.options.Registration != regpool.PerCommand {
		why = "the device has no memory windows"
	}
	return "", warning(fmt.Sprintf("per-command (%s), so %s; `--registration static` avoids that, but %s", why, perCommandCost, staticRisk))
}
