package top

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// The control sequences of a VT100 and its successors.
const (
	// enterScreen switches to the alternate screen, hides the cursor and cuts long lines off.
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	cursorHome  = "\x1b[H"
	eraseLine   = "\x1b[K"
	eraseBelow  = "\x1b[J"
)

const (
	// quitKeys are q, Ctrl-C and Ctrl-D.
	quitKeys = "qQ\x03\x04"
	// defaultHeight is for a terminal that does not give its size.
	defaultHeight = 24
)

// OutputIsTerminal reports whether [Watch] can draw on the standard output.
func OutputIsTerminal() bool { return term.IsTerminal(unix.Stdout) && os.Getenv("TERM") != "dumb" }

// screen is the terminal of the standard output, while top draws on it.
type screen struct {
	keyboard *term.State // The state to restore, or nil if top does not read keys.
}

// openScreen calls quit when the user presses a key for that.
func openScreen(quit func()) *screen {
	s := new(screen)
	// The kernel stops a background process that reads the terminal or changes its mode. In the background top
	// therefore reads no keys, and only a signal ends it.
	if foreground, err := unix.IoctlGetUint32(unix.Stdin, unix.TIOCGPGRP); err == nil && int(foreground) == unix.Getpgrp() {
		s.keyboard, _ = term.MakeRaw(unix.Stdin)
	}
	if s.keyboard != nil {
		go func() {
			awaitQuitKey()
			quit()
		}()
	}
	fmt.Print(enterScreen) // If this fails, so does the first draw.
	return s
}

// awaitQuitKey also returns if the terminal has gone.
func awaitQuitKey() {
	keys := make([]byte, 64)
	for {
		n, err := os.Stdin.Read(keys)
		if err != nil || bytes.ContainsAny(keys[:n], quitKeys) {
			return
		}
	}
}

func (s *screen) height() int {
	if _, height, err := term.GetSize(unix.Stdout); err == nil && height > 0 {
		return height
	}
	return defaultHeight
}

// draw replaces what is shown, line by line so that nothing flickers. The text must be printable.
func (s *screen) draw(text string) error {
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	lines = lines[:min(len(lines), s.height())]
	_, err := fmt.Print(cursorHome, strings.Join(lines, eraseLine+"\r\n"), eraseBelow)
	return err
}

func (s *screen) close() error {
	_, err := fmt.Print(leaveScreen)
	if s.keyboard != nil {
		err = errors.Join(err, term.Restore(unix.Stdin, s.keyboard))
	}
	return err
}
