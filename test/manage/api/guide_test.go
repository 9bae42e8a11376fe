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

// The example runs with a network, processes and mounts of its own, so it may use the default ports and /srv.
const prelude = `
ip link set lo up
mount -t tmpfs none /srv
mkdir /srv/disks
`

func TestTheNetworkExampleWorksAsWritten(t *testing.T) {
	t.Parallel()
	guest.NeedRoot(t)
	guest.Need(t, "openssl", "curl")
	page, err := os.ReadFile(filepath.Join(guest.Root(t), "docs", "management.md"))
	rig.Check(t, err)
	_, section, _ := strings.Cut(string(page), "\n## Over the network\n")
	section, _, _ = strings.Cut(section, "\n## ")
	script := prelude
	for _, block := range regexp.MustCompile("(?s)```(sh|toml)\n(.*?)```").FindAllStringSubmatch(section, -1) {
		if block[1] == "toml" {
			block[2] = fmt.Sprintf("cat >target.toml <<'EOF'\n%sEOF\n", block[2])
		}
		script += block[2]
	}
	cmd := rig.Command(t, "unshare", "--net", "--pid", "--kill-child", "--mount-proc", "bash", "-xeo", "pipefail", "-c", script)
	cmd.Dir, cmd.Env = t.TempDir(), append(cmd.Env, "PATH="+rig.Programs(t)+":"+os.Getenv("PATH"), "no_proxy=*")
	if result := rig.Try(t, cmd); result.Status != 0 || !strings.Contains(result.Stdout, `{"name":"web"`) {
		t.Errorf("the exit status is %d:\n%s\n%s", result.Status, result.Stdout, result.Stderr)
	}
}
