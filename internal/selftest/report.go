package selftest

import (
	"net/netip"

	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs/ibv"
)

// Report is the outcome of a test. What could not be found out is empty.
type Report struct {
	Address  netip.Addr `json:"address"`
	Device   string     `json:"device"`
	Driver   string     `json:"driver"`
	Firmware string     `json:"firmware"`
	RDMACore string     `json:"rdma_core"`
	Kernel   string     `json:"kernel"`
	Steps    []Step     `json:"steps"`
	// Passed says that the test ran to its end, and that no step failed.
	Passed bool `json:"passed"`
}

// Verdict is how a step ended.
type Verdict string

// The verdicts.
const (
	Passed  Verdict = "ok"
	Failed  Verdict = "failed"
	Skipped Verdict = "skipped"
)

// Step is one check, under one registration strategy and one way of polling.
type Step struct {
	Name         string           `json:"name"`
	Registration regpool.Strategy `json:"registration,omitempty"`
	Polling      ibv.Polling      `json:"polling,omitempty"`
	Verdict      Verdict          `json:"verdict"`
	// Detail says what was seen, what went wrong, or why the step was skipped.
	Detail         string  `json:"detail"`
	IOPS           float64 `json:"iops,omitempty"`
	BytesPerSecond float64 `json:"bytes_per_second,omitempty"`
	// Log has the first warnings of both ends during a step that failed.
	Log []string `json:"log,omitempty"`
}

// Failures returns the steps that failed.
func (r *Report) Failures() (failed []Step) {
	for _, step := range r.Steps {
		if step.Verdict == Failed {
			failed = append(failed, step)
		}
	}
	return failed
}
