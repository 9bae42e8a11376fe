package main

import (
	"fmt"
	"os"

	"github.com/schollz/progressbar/v3"

	"github.com/goiser/goiser/initiator/transfer"
)

// progressBars draws a line on standard error for each phase of a copy.
type progressBars struct {
	phase transfer.Phase
	bar   *progressbar.ProgressBar
}

func (p *progressBars) show(progress transfer.Progress) {
	if progress.Total == 0 {
		return
	}
	if progress.Phase != p.phase {
		p.end()
		p.phase = progress.Phase
		p.bar = progressbar.NewOptions64(progress.Total, progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetDescription(string(p.phase)),
			progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(),
			progressbar.OptionSetWidth(20), progressbar.OptionSetSpinnerChangeInterval(0))
	}
	_ = p.bar.Set64(progress.Done)
}

// end ends the line of the last bar.
func (p *progressBars) end() {
	if p.bar != nil {
		fmt.Fprintln(os.Stderr)
	}
}
