//go:build ceph

package ceph

import (
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/test/manage/jobs"
	"github.com/goiser/goiser/test/pools"
)

func TestJobsInACephPool(t *testing.T) {
	t.Parallel()
	const objectSize = 4 << 20
	path := newNamespace(t)
	jobs.Run(t, target, "rbd:"+path, func() int64 { return objectSize * int64(len(objects(t, path, "rbd_data"))) })
}

func TestAFullCephPool(t *testing.T) {
	t.Parallel()
	const small = "small"
	rig.Check(t, script("ceph osd pool create "+small+" 1; rbd pool init "+small))
	c := poolAt(small)
	c.Ceph.User = ""
	p := pools.Open(t, c)
	setQuota := func(bytes string, full bool) func() {
		return func() {
			rig.Run(t, "ceph", "osd", "pool", "set-quota", small, "max_bytes", bytes)
			rig.Eventually(t, "the cluster reports the change", func() bool {
				space, err := p.Space()
				rig.Check(t, err)
				return space.Allocated > 0 && full == (space.Free == 0) && full == strings.Contains(rig.Run(t, "ceph", "osd", "pool", "ls", "detail"), "full_quota")
			})
		}
	}
	jobs.RunFull(t, target, "rbd:"+small, setQuota("1048576", true), setQuota("0", false))
}
