package config

import (
	"strings"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target"
)

func (p *planner) limit(key Key, limit Limit) target.Limit {
	planned := target.Limit{IOPS: int64(limit.IOPS)}
	if limit.Bandwidth != "" {
		size, err := cli.ParseSize(strings.TrimSuffix(strings.TrimSpace(limit.Bandwidth), "/s"))
		if err != nil {
			p.fail(key.with("bandwidth"), "%q: %w", limit.Bandwidth, err)
		}
		planned.Bandwidth = int64(size)
	}
	// The two limits are checked separately, so that each warning has the line of its own key.
	if warning := (target.Limit{IOPS: planned.IOPS}).Warning(); warning != "" {
		p.warn(key.with("iops"), "%s", warning)
	}
	if warning := (target.Limit{Bandwidth: planned.Bandwidth}).Warning(); warning != "" {
		p.warn(key.with("bandwidth"), "%s", warning)
	}
	return planned
}
