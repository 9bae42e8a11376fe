package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// Printable escapes whatever a terminal would act on instead of showing.
func Printable(text string) string {
	return escapeUnprintable(text, func(raw string) string { return strings.Trim(strconv.Quote(raw), `"`) })
}

// printableJSON escapes the controls that JSON encoders leave alone, such as C1 and bidi marks.
func printableJSON(text string) string {
	return escapeUnprintable(text, func(raw string) (escaped string) {
		if raw[0] < ' ' { // This is a newline between values; the encoder has escaped those in strings.
			return raw
		}
		for _, unit := range utf16.Encode([]rune(raw)) {
			escaped += fmt.Sprintf(`\u%04x`, unit)
		}
		return escaped
	})
}

func escapeUnprintable(text string, escape func(raw string) string) string {
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if raw := text[:size]; strconv.IsGraphic(r) && utf8.ValidString(raw) {
			out.WriteString(raw)
		} else {
			out.WriteString(escape(raw))
		}
		text = text[size:]
	}
	return out.String()
}

// WriteJSON writes v as indented JSON and a newline.
func WriteJSON(w io.Writer, v any) error {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(v); err != nil {
		return err
	}
	_, err := io.WriteString(w, printableJSON(text.String()))
	return err
}

// NewLogger returns a logger that writes lines to stderr, from the named level up, or "none".
func NewLogger(level string) (*zap.Logger, error) {
	if strings.EqualFold(level, "none") {
		return zap.NewNop(), nil
	}
	least, err := zapcore.ParseLevel(strings.ToLower(level))
	if err != nil {
		return nil, Usagef("unknown log level %q; use debug, info, warn, error or none", level)
	}
	encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
	return zap.New(zapcore.NewCore(encoder, zapcore.AddSync(logWriter{os.Stderr}), least)), nil
}

// logWriter keeps a peer's text, which reaches the log in JSON fields, from acting on a terminal.
type logWriter struct{ *os.File }

func (w logWriter) Write(line []byte) (int, error) {
	_, err := w.WriteString(printableJSON(string(line)))
	return len(line), err
}
