package admin

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

var install = flag.Bool("install", false, "run the tests that build everything afresh")

// shell runs a script in an empty folder, with a network and processes of its own. So it may use
// the default port, cannot download, and leaves nothing running.
func shell(t *testing.T, script string, env ...string) string {
	t.Helper()
	guest.NeedRoot(t)
	cmd := rig.Command(t, "unshare", "--net", "--pid", "--kill-child", "--mount-proc", "bash", "-ec", "ip link set lo up\n"+script)
	cmd.Dir, cmd.Env = t.TempDir(), append(append(cmd.Env, "ROOT="+guest.Root(t)), env...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s\n%s", err, script, output)
	}
	return string(output)
}

// example returns the first block of code in a language that follows a heading.
func example(t *testing.T, page, heading, language string) string {
	text, err := os.ReadFile(filepath.Join(guest.Root(t), page))
	rig.Check(t, err)
	match := regexp.MustCompile("(?s)# " + heading + "\n.*?```" + language + "\n(.*?)```").FindSubmatch(text)
	if match == nil {
		t.Fatalf("%s has no %s under %q", page, language, heading)
	}
	return string(match[1])
}

func quickStart(t *testing.T, bin string) {
	t.Log(shell(t, example(t, "README.md", "Quick start", "sh"), "PATH="+bin+":/usr/sbin:/usr/bin:/sbin:/bin"))
}

func needInstall(t *testing.T) {
	if !*install {
		t.Skip("slow: run make test-install")
	}
}

func TestInstallThePackage(t *testing.T) {
	needInstall(t)
	guest.Need(t, "dpkg-shlibdeps", "systemd-analyze")
	root := t.TempDir()
	shell(t, `
		package=$("$ROOT/packaging/build-deb" goiser dist)
		dpkg-deb --field "$package" Depends | grep librdmacm
		dpkg-deb --extract "$package" "$TO"
		cd "$TO"
		ls usr/share/man/man8/iser-{target-serve,target-disk-create,init-copy}.8.gz usr/share/doc/goiser/openapi.json usr/share/bash-completion/completions/iser-{target,init}
		test "$(find etc ! -type d)" = etc/multipath/conf.d/goiser.conf
		dpkg-deb --info "$package" conffiles | grep -x /etc/multipath/conf.d/goiser.conf
		usr/bin/iser-target --version | grep -F "$(dpkg-deb --field "$package" Version)"
		usr/bin/iser-target check usr/share/goiser/target.toml.example
		sed -i "s#=/usr/bin/iser#=$TO/usr/bin/iser#" lib/systemd/system/*
		systemd-analyze verify --man=no --recursive-errors=no "$TO"/lib/systemd/system/iser-target.service`, "TO="+root)
	quickStart(t, root+"/usr/bin")
}

// It installs what is committed. The other modules come from the cache, and ours from git.
func TestInstallWithGo(t *testing.T) {
	needInstall(t)
	guest.Need(t, "git")
	bin := t.TempDir()
	shell(t, `
		git init -q --bare repository
		git -C repository fetch -q --update-shallow "$ROOT" HEAD:refs/heads/main
		git -C repository symbolic-ref HEAD refs/heads/main
		export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$PWD/repository.insteadOf" GIT_CONFIG_VALUE_0=https://github.com/goiser/goiser
		export GOPROXY="file://$(go env GOMODCACHE)/cache/download" GOPRIVATE=github.com/goiser GONOPROXY=github.com/goiser GOSUMDB=off
		GOMODCACHE=$PWD/modules GOFLAGS='-modcacherw -trimpath' go install github.com/goiser/goiser/cmd/...@latest`, "GOBIN="+bin)
	quickStart(t, bin)
}

func TestTheDocumentedConfigurationsAreValid(t *testing.T) {
	dir := t.TempDir()
	rig.Check(t, os.WriteFile(dir+"/host1.secret", []byte("documented-secret"), 0o600))
	rig.Check(t, os.WriteFile(dir+"/target.toml", []byte(example(t, "docs/configuration.md", "The target's configuration file", "toml")), 0o600))
	for file, disks := range map[string]int{dir + "/target.toml": 2, guest.Root(t) + "/packaging/target.toml.example": 1} {
		if listed := rig.Run(t, "iser-target", "check", file); strings.Count(listed, " LUN ") != disks {
			t.Errorf("%s: %s", file, listed)
		}
	}
}
