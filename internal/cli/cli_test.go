package cli

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"pgregory.net/rapid"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]Size{
		"0": 0, "4096": 4096, "4k": 4096, "4K": 4096, "4KiB": 4096, "4Ki": 4096, "4 kib": 4096, "512B": 512,
		"10G": 10 << 30, "10\u00a0GiB": 10 << 30, "1.5M": 3 << 19, "010": 10, "7E": 7 << 60,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "not a size", "-1": "not a size", "k": "not a size", "1,5G": "not a size", "1e3": "not a size", "4kk": "not a size",
		"10GB": "write 10GiB", "0.1k": "whole number", "8E": "too large", "99999999999999999999": "too large",
	} {
		if _, err := ParseSize(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseSize(%q): %v; want %q", text, err, want)
		}
	}
}

func TestSizeReadsBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := Size(rapid.Int64Min(0).Draw(t, "size")) &^ (1<<rapid.IntRange(0, 62).Draw(t, "zeros") - 1)
		if got, err := ParseSize(size.String()); got != size || err != nil {
			t.Fatalf("%d printed as %q and read as %d, %v", size, size, got, err)
		}
	})
}

func TestRounded(t *testing.T) {
	for size, want := range map[Size]string{0: "0 B", 1023: "1023 B", 1536: "1.5 KiB", 64 << 20: "64 MiB", 1<<63 - 1: "8 EiB"} {
		if got := size.Rounded(); got != want {
			t.Errorf("%d is %q, want %q", size, got, want)
		}
	}
}

func TestReadCredentials(t *testing.T) {
	for text, problem := range map[string]string{
		"iqn.a:b\npa%s s":                    "",
		"\ufeffiqn.a:b \r\n\r\npa%s s\r\n\n": "",
		"iqn.a:b%pa%s s\n":                   "",
		"":                                   "does not hold",
		"pa:s s\n":                           "does not hold",
		"a\nb\npa%s s":                       "does not hold",
		"\xff\xfea\x00":                      "UTF-16",
		strings.Repeat("a", 5000):            "too long",
	} {
		path := filepath.Join(t.TempDir(), "chap")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		got, err := ReadCredentials(path)
		if problem == "" && (err != nil || got.User != "iqn.a:b" || got.Secret != "pa%s s") {
			t.Errorf("%q gave %q, %q, %v", text, got.User, got.Secret, err)
		}
		if problem != "" && (err == nil || !strings.Contains(err.Error(), problem) || strings.Contains(err.Error(), "s s")) {
			t.Errorf("%q gave %v, want %q", text, err, problem)
		}
	}
}

func TestPeerTextStaysText(t *testing.T) {
	const text = "é \"\x1b[2J\n\u009b\u202e\U000e0001"
	if got, want := Printable(text+"\xff"), `é "\x1b[2J\n\u009b\u202e\U000e0001\xff`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	var out strings.Builder
	var back string
	if err := errors.Join(WriteJSON(&out, text), json.Unmarshal([]byte(out.String()), &back)); err != nil || back != text {
		t.Errorf("%s read back as %q, %v", &out, back, err)
	}
	if line := strings.TrimSpace(out.String()); Printable(line) != line {
		t.Errorf("%q is not printable", line)
	}
}

func TestExitStatus(t *testing.T) {
	manual := t.TempDir()
	for _, c := range []struct {
		args    string
		status  int
		message string
	}{
		{"do fine", 0, ""},
		{"--version", 0, ""},
		{"completion bash", 0, ""},
		{"manual " + manual, 0, ""},
		{"do fail", 1, "tool: one; two\n"},
		{"do misuse", 2, "tool: misused\n"},
		{"do", 2, "missing HOW; see 'tool do --help'"},
		{"do --what", 2, "unknown flag"},
		{"", 2, "name a command"},
		{"completion sh", 2, "use one of bash"},
		{"iscsi://me%secret@host", 2, `"iscsi://***@host"`},
	} {
		root := &cobra.Command{Use: "tool"}
		root.AddCommand(&cobra.Command{Use: "do", Args: Args("HOW"), RunE: func(_ *cobra.Command, args []string) error {
			return map[string]error{"fail": errors.New("one\ntwo"), "misuse": Usagef("misused")}[args[0]]
		}})
		var stderr strings.Builder
		root.SetArgs(strings.Fields(c.args))
		root.SetOut(io.Discard)
		root.SetErr(&stderr)
		if status := Main(root); status != c.status || !strings.Contains(stderr.String(), c.message) {
			t.Errorf("%q ended with %d and %q; want %d and %q", c.args, status, &stderr, c.status, c.message)
		}
	}
	if _, err := os.Stat(filepath.Join(manual, "tool-do.8")); err != nil {
		t.Error(err)
	}
}
