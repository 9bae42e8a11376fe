// Package doctor finds what keeps this machine from using RDMA, or from reaching a disk, for
// `iser-init doctor`. [Run] checks each layer from the kernel's modules up to a read, and writes nothing.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
)

// Verdict is how a step ended.
type Verdict int

// The verdicts.
const (
	Passed Verdict = iota
	// Warned means that the step works, but the user should know of a cost or a risk.
	Warned
	Failed
)

// Finding is the outcome of one step.
type Finding struct {
	Step    string
	Verdict Verdict
	// Detail says what was found. It is empty for a failure, which is the error of [Run].
	Detail string
}

// Run carries out the steps that the URL's transport needs, and calls report after each. It stops at the
// first that fails, with an error that says what to do. If url is empty it checks this machine alone.
func Run(ctx context.Context, url string, options initiator.Options, report func(Finding)) (err error) {
	d := &doctor{host: host{root: os.DirFS("/")}, ctx: ctx, options: options, text: url}
	if url != "" {
		if d.url, err = initiator.ParseURL(url); err != nil {
			return err
		}
	}
	defer d.close()
	return runSteps(d.steps(), report)
}

func runSteps(steps []step, report func(Finding)) error {
	for _, s := range steps {
		found, err := s.check()
		w, warned := errors.AsType[warning](err)
		switch {
		case warned:
			report(Finding{s.name, Warned, string(w)})
		case err != nil:
			report(Finding{s.name, Failed, ""})
			return fmt.Errorf("%s: %w", s.name, err)
		default:
			report(Finding{s.name, Passed, found})
		}
	}
	return nil
}

// warning is an error that does not stop the run.
type warning string

func (w warning) Error() string { return string(w) }

// step is one check, which returns what it has found, or an error with the remedy.
type step struct {
	name  string
	check func() (string, error)
}

// doctor is the state of one run. Each step uses what the earlier ones have found.
type doctor struct {
	host
	ctx     context.Context
	options initiator.Options
	text    string // The URL as given, or empty.
	url     initiator.URL

	provider verbs.Provider
	port     rdmaPort
	endpoint verbs.Endpoint   // It never connects, and keeps the device open.
	strategy regpool.Strategy // The registration strategy that the plan has chosen.

	// One attempt to log in serves several steps, because its error says how far it got.
	loginErr error
	disk     *initiator.Disk
	targets  int
}

func (d *doctor) steps() []step {
	steps := []step{{"route", d.checkIPRoute}}
	if d.text == "" || d.url.Transport == initiator.ISER {
		steps = []step{
			{"modules", d.checkModules},
			{"device", d.checkDevices},
			{"port state", d.checkPorts},
			{"GID", d.checkGIDs},
			{"library", d.checkLibrary},
			{"route", d.checkRDMARoute},
			{"MTU", func() (string, error) { return d.checkMTU(d.port) }},
			{"locked memory", d.checkLockedMemory},
			{"plan", d.checkPlan},
			{"registration", d.checkRegistration},
		}
	}
	if d.text == "" {
		return steps
	}
	steps = append(steps, step{"listener", d.checkListener}, step{"login", d.checkLogin})
	if d.url.LUN == initiator.NoLUN {
		return steps
	}
	if d.url.Transport == initiator.ISERTCP {
		steps = append(steps, step{"plan", d.sessionPlan})
	}
	return append(steps, step{"read", d.checkRead})
}

func (d *doctor) close() {
	if d.disk != nil {
		_ = d.disk.Close()
	}
	if d.endpoint != nil {
		_ = d.endpoint.Close()
	}
}
