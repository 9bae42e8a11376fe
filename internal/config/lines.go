package config

import (
	"iter"
	"slices"
	"strconv"
	"strings"

	"github.com/BurntSushi/toml"
)

// lineIndex maps each key to the line of the statement that first defines it. The TOML library does not expose
// positions, so indexLines parses each statement of a valid file on its own.
type lineIndex map[string]int

// indexName leaves out every index of 0, because a single value stands for a list of one.
func indexName(key Key) string {
	var name strings.Builder
	for _, step := range key {
		if text, named := step.(string); named {
			name.WriteString("." + text)
		} else if step != 0 {
			name.WriteString("#" + strconv.Itoa(step.(int)))
		}
	}
	return name.String()
}

// of returns the line of a key, or else that of the table that lacks it.
func (x lineIndex) of(key Key) int {
	for ; len(key) > 0; key = key[:len(key)-1] {
		if line, found := x[indexName(key)]; found {
			return line
		}
	}
	return 1
}

func indexLines(text string) lineIndex {
	x := lineIndex{}
	lengths := map[string]int{} // The number of tables so far in each array of tables.
	var table Key
	for line, statement := range statements(text) {
		var document map[string]any
		parsed, err := toml.Decode(statement, &document)
		switch {
		case err != nil || len(document) == 0:
		case strings.HasPrefix(statement, "["):
			table = nil
			heading := slices.MaxFunc(parsed.Keys(), func(a, b toml.Key) int { return len(a) - len(b) })
			for i, name := range heading {
				table = table.with(foldKey(name))
				array := indexName(table)
				if i == len(heading)-1 && strings.HasPrefix(statement, "[[") {
					lengths[array]++
				}
				table = table.with(max(0, lengths[array]-1))
				x.add(table, nil, line)
			}
		default:
			x.add(table, document, line)
		}
	}
	return x
}

// add records the line for a key and for every key inside its value. A key that already has a line keeps it.
func (x lineIndex) add(key Key, value any, line int) {
	if name := indexName(key); x[name] == 0 {
		x[name] = line
	}
	switch value := value.(type) {
	case map[string]any:
		for name, inner := range value {
			x.add(key.with(foldKey(name)), inner, line)
		}
	case []any, []map[string]any:
		for i, item := range asList(value) {
			x.add(key.with(i), item, line)
		}
	}
}

// statements yields the first line number and the text of each statement in a valid file.
func statements(text string) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		for line := 1; text != ""; {
			statement := text[:statementLength(text)]
			if !yield(line, strings.TrimSpace(statement)) {
				return
			}
			line, text = line+strings.Count(statement, "\n"), text[len(statement):]
		}
	}
}

// statementLength returns the length of the first statement, up to and including the first line end outside all
// strings and brackets.
func statementLength(text string) int {
	depth := 0
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '[', '{':
			depth++
		case ']', '}':
			depth--
		case '"', '\'':
			i += stringLength(text[i:]) - 1
		case '#':
			comment, _, _ := strings.Cut(text[i:], "\n")
			i += len(comment) - 1
		case '\n':
			if depth == 0 {
				return i + 1
			}
		}
	}
	return len(text)
}

// stringLength returns the length of the string that text starts with, quotes included.
func stringLength(text string) int {
	quote := text[:1]
	if triple := strings.Repeat(quote, 3); strings.HasPrefix(text, triple) {
		quote = triple
	}
	for i := len(quote); i < len(text); i++ {
		if text[i] == '\\' && quote[0] == '"' {
			i++
		} else if strings.HasPrefix(text[i:], quote) {
			// A multi-line string may end in quotes of its own, just before the closing three.
			return len(text) - len(strings.TrimLeft(text[i:], quote[:1]))
		}
	}
	return len(text)
}
