package config

import "testing"

func TestEveryKeyHasItsLine(t *testing.T) {
	lines := indexLines(`version = 1 # [it's
[[target]]
name = """a "quoted" [name
lun = 3""""
[[target.disk]]
path = 'C:\'
  [[ target . "Disk" ]] # ]
serial = "\"["
[[target]]
disk = [
  {lun = 0}, # {
  {lun = 1, Read-Only = true},
]
[[target]]
[[target.disk]]

lun = 0
[discovery]
user = ""
secret = "x"`)
	for _, c := range []struct {
		key  Key
		want int
	}{
		{Key{"version"}, 1},
		{Key{"metrics"}, 1},
		{Key{"target", 0, "name"}, 3},
		{Key{"target", 0, "lun"}, 2},
		{Key{"target", 0, "disk", 0, "path"}, 6},
		{Key{"target", 0, "disk", 1, "path"}, 7},
		{Key{"target", 0, "disk", 1, "serial"}, 8},
		{Key{"target", 1, "name"}, 9},
		{Key{"target", 1, "disk", 1, "read_only"}, 10},
		{Key{"target", 2, "disk", 0, "lun"}, 17},
		{Key{"discovery", "secret"}, 20},
	} {
		if got := lines.of(c.key); got != c.want {
			t.Errorf("%#v is on line %d, want %d", c.key, got, c.want)
		}
	}
}
