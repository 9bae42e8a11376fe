package main

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/selftest"
	"github.com/goiser/goiser/verbs/ibv"
)

const (
	selfTestFlag = "self-test"
	// selfTestLoadTime makes the test take about a minute on a device that has every strategy.
	selfTestLoadTime = 3 * time.Second
)

// selfTest holds the flags of `doctor --self-test`.
type selfTest struct {
	address  string
	loadTime time.Duration
	wantJSON bool
}

func (s *selfTest) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&s.address, selfTestFlag, "", "run a target and an initiator on the RDMA device that has this IP `address`")
	flags.DurationVar(&s.loadTime, "time", selfTestLoadTime, "with --self-test, run each load for this long")
	flags.BoolVar(&s.wantJSON, "json", false, "with --self-test, print JSON")
}

// config checks the flags. Of the connection's, only a strategy and a way of polling apply.
func (s *selfTest) config(cmd *cobra.Command, conn *connection) (selftest.Config, error) {
	config := selftest.Config{LoadTime: s.loadTime, NewProvider: ibv.New, Progress: func(*selftest.Report) {}}
	address, err := netip.ParseAddr(strings.Trim(strings.TrimSpace(s.address), "[]"))
	if err != nil {
		return config, cli.Usagef("--self-test takes this machine's IP address on the device, with no port or URL around it; `iser-init doctor` lists them")
	}
	if s.loadTime <= 0 {
		return config, cli.Usagef("--time must be above zero; use a time like 3s")
	}
	config.Address = address.Unmap()
	config.Strategy, config.Polling, err = conn.deviceOptions()
	if !cmd.Flags().Changed("registration") {
		config.Strategy = ""
	}
	return config, err
}

func (s *selfTest) run(cmd *cobra.Command, conn *connection) error {
	config, err := s.config(cmd, conn)
	if err != nil {
		return err
	}
	out := cmd.OutOrStdout()
	if !s.wantJSON {
		config.Progress = func(report *selftest.Report) { printLastStep(out, report) }
	}
	report := selftest.Run(cmd.Context(), config)
	if s.wantJSON {
		err = cli.WriteJSON(out, struct {
			Version string `json:"version"`
			*selftest.Report
		}{cli.Version(), report})
	} else if report.Passed {
		_, err = fmt.Fprintf(out, "\n%s passed the self-test\n", cli.Printable(report.Device))
	}
	switch failures := report.Failures(); {
	case len(failures) > 0 && report.Device == "":
		return fmt.Errorf("self-test: %s", failures[0].Detail)
	case len(failures) > 0:
		return fmt.Errorf("%s failed %d of the self-test's steps; put the whole output in a bug report", report.Device, len(failures))
	}
	return cmp.Or(err, cmd.Context().Err())
}

// printLastStep puts what is known of the device before the first step.
func printLastStep(w io.Writer, r *selftest.Report) {
	const columns = "%-6s%-12s%-14s%-10s%s\n"
	if len(r.Steps) == 1 {
		for _, row := range [][2]string{
			{"address", r.Address.String()}, {"device", r.Device}, {"driver", r.Driver}, {"firmware", r.Firmware},
			{"rdma-core", r.RDMACore}, {"kernel", r.Kernel}, {"goiser", cli.Version()},
		} {
			fmt.Fprintf(w, "%-11s%s\n", row[0], cli.Printable(cmp.Or(row[1], "unknown")))
		}
		fmt.Fprintf(w, "\n"+columns, "", "step", "registration", "polling", "result")
	}
	step := r.Steps[len(r.Steps)-1]
	verdict := map[selftest.Verdict]string{selftest.Passed: "ok", selftest.Failed: "FAIL", selftest.Skipped: "skip"}[step.Verdict]
	fmt.Fprintf(w, columns, verdict, step.Name, step.Registration, step.Polling, cli.Printable(strings.ReplaceAll(step.Detail, "\n", "; ")))
	for _, line := range step.Log {
		fmt.Fprintf(w, "%-6s%s\n", "", cli.Printable(line))
	}
}
