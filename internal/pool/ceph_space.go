//go:build ceph

package pool

import (
	"encoding/json"
	"fmt"

	"github.com/goiser/goiser/internal/cephconn"
)

// cephUsage is the part of `ceph df detail` that concerns us. Its bytes are counted before replication.
type cephUsage struct {
	Pools []struct {
		ID    int64 `json:"id"`
		Stats struct {
			Stored    int64 `json:"stored"`
			Available int64 `json:"max_avail"`
			Quota     int64 `json:"quota_bytes"`
		} `json:"stats"`
	} `json:"pools"`
}

// cephSpace returns figures that are some seconds old. Both are zero until a Ceph manager has reported any.
func cephSpace(conn *cephconn.Conn, poolID int64) (Space, error) {
	text, _, err := conn.MonCommand([]byte(`{"prefix": "df", "detail": "detail", "format": "json"}`))
	if err != nil {
		return Space{}, err
	}
	var usage cephUsage
	if err := json.Unmarshal(text, &usage); err != nil {
		return Space{}, fmt.Errorf("the answer to `ceph df` is not understood (%w); check that the cluster has Ceph 16 or later", err)
	}
	space := Space{Snapshots: true}
	for _, pool := range usage.Pools {
		if pool.ID != poolID {
			continue
		}
		space.Allocated, space.Free = pool.Stats.Stored, pool.Stats.Available
		if pool.Stats.Quota > 0 {
			space.Free = max(0, min(space.Free, pool.Stats.Quota-pool.Stats.Stored))
		}
	}
	return space, nil
}
