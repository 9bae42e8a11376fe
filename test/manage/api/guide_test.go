package api_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// The guide runs with a network, processes and mounts of its own, so it may use the default ports and /srv.
const prelude = `
ip link set lo up
mount -t tmpfs none /srv
truncate -s 512M /srv/xfs
mkfs.xfs -q /srv/xfs
mkdir /srv/disks
mount -o loop /srv/xfs /srv/disks
`

func TestTheGuideWorksAsWritten(t *testing.T) {
	t.Parallel()
	guest.NeedRoot(t)
	guest.Need(t, "mkfs.xfs", "openssl", "curl")
	page, err := os.ReadFile(filepath.Join(guest.Root(t), "docs", "management.md"))
	rig.Check(t, err)
	script := prelude
	for _, block := range regexp.MustCompile("(?s)```(sh|toml)\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		if block[1] == "toml" { // A server with this file takes the place of the first.
			block[2] = fmt.Sprintf("kill $!\nwait $!\ncat >target.toml <<'EOF'\n%sEOF\n", block[2])
		}
		script += block[2]
	}
	script += "cmp -n 4M image vm1.img\n"
	cmd := rig.Command(t, "unshare", "--net", "--pid", "--kill-child", "--mount-proc", "bash", "-xeo", "pipefail", "-c", script)
	cmd.Dir, cmd.Env = t.TempDir(), append(cmd.Env, "PATH="+rig.Programs(t)+":"+os.Getenv("PATH"), "no_proxy=*")
	if result := rig.Try(t, cmd); result.Status != 0 || !strings.Contains(result.Stdout, `{"name":"web"`) {
		t.Errorf("the exit status is %d:\n%s\n%s", result.Status, result.Stdout, result.Stderr)
	}
}
