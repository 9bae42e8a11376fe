package admin

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// rulesScript serves two disks under the rules in $RULES. Its function login prints what an initiator
// gets at each LUN. A connection to one of the machine's own addresses also comes from that address.
const rulesScript = `
ip address add 192.0.2.7/32 dev lo
ip address add 198.51.100.7/32 dev lo
umask 077
for user in admin backup; do
	echo secret-of-$user >$user.secret
	printf '%s\n' $user secret-of-$user >$user.chap
done
cat >target.toml <<END
version = 1
state_dir = "state"
portal = [{listen = "0.0.0.0:3260", transports = ["iscsi"]}]
[[target]]
name = "iqn.2026-01.com.example:vms"
disk = [{lun = 0, path = "memory:1M"}, {lun = 1, path = "memory:2M"}]
$RULES
END
iser-target serve --config target.toml >urls 2>log &
while [ ! -s urls ]; do kill -0 $! || { cat log; exit 1; }; sleep 0.1; done

login() {
	local flags=(--initiator-name iqn.2026-01.com.example:$1) lun url
	[ $3 = none ] || flags+=(--chap-file $3.chap)
	for lun in 0 1; do
		url=iscsi://$2/iqn.2026-01.com.example:vms/$lun
		if ! iser-init info "${flags[@]}" $url >/dev/null 2>&1; then echo -n " nothing"
		elif echo data | iser-init copy "${flags[@]}" - $url 2>/dev/null; then echo -n " writes"
		else echo -n " reads"
		fi
	done
	echo
}
`

func TestTheDocumentedAccessRulesGiveTheDocumentedResults(t *testing.T) {
	t.Parallel()
	const name = "docs/configuration.md"
	page, err := os.ReadFile(filepath.Join(guest.Root(t), name))
	rig.Check(t, err)
	results := map[string]string{
		"Writes LUN 0, and sees no other": " writes nothing\n",
		"Writes every LUN":                " writes writes\n",
		"Reads every LUN":                 " reads reads\n",
		"Refused":                         " nothing nothing\n",
	}
	var logins, want strings.Builder
	row := regexp.MustCompile("(?m)^\\| `(\\w+)` \\| ([0-9.]+) \\| `?(\\w+)`? \\| ([^|]+) \\|")
	for _, cells := range row.FindAllStringSubmatch(string(page), -1) {
		logins.WriteString("login " + strings.Join(cells[1:4], " ") + "\n")
		want.WriteString(results[cells[4]])
	}
	rules := example(t, name, regexp.QuoteMeta("`[[target.allow]]`"), "toml")
	got := shell(t, rulesScript+logins.String(), "RULES="+rules, "PATH="+rig.Programs(t)+":"+os.Getenv("PATH"))
	if got != want.String() || got == "" {
		t.Errorf("these logins:\n%sgot:\n%sbut the page says:\n%s", &logins, got, &want)
	}
}
