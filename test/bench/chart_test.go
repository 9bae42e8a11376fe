package bench

import (
	"bytes"
	"fmt"
	"html"
)

type bar struct {
	name  string
	ratio float64
}

// barGroup is one load. Its first bar is ours.
type barGroup struct {
	title string
	bars  []bar
}

// drawChart returns an SVG image with a horizontal bar for each ratio.
func drawChart(groups []barGroup) []byte {
	const width, left, longest, top, pitch, gap = 760, 240, 420, 44, 17, 12
	var most float64
	for _, g := range groups {
		for _, b := range g.bars {
			most = max(most, b.ratio)
		}
	}
	var body bytes.Buffer
	y := top
	for _, g := range groups {
		fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", left-10, y+12, html.EscapeString(g.title))
		for i, b := range g.bars {
			length, color := int(b.ratio/most*longest), "#b4bcc6"
			if i == 0 {
				color = "#1565c0"
			}
			fmt.Fprintf(&body, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/>`, left, y, length, pitch-2, color)
			fmt.Fprintf(&body, `<text x="%d" y="%d">%s %.1fx</text>`+"\n", left+length+6, y+12, html.EscapeString(b.name), b.ratio)
			y += pitch
		}
		y += gap
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
<text x="16" y="26" font-size="15" font-weight="bold">I/Os per second as a multiple of tgt's, over loopback TCP</text>
%s</svg>
`, width, y, &body)
}
