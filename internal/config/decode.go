package config

import (
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// decode checks a value that the TOML library has parsed, and stores it in a field of a [Config].
//
// The library can fill structs too, but its errors would mislead. It keeps one position for all tables of an
// array, so it reports a mistake in the first [[target.disk]] at a line of the last one, and its list of unknown
// keys does not say which table has them. If a key is written as both lun and LUN, it picks one at random. It
// also does not take Read-Only for read_only, [portal] for [[portal]], or "5" for 5, as we do. Correcting these
// before calling it would take this same walk over the fields.
func decode(key Key, value any, into reflect.Value) error {
	switch into.Kind() {
	case reflect.Struct:
		return decodeTable(key, value, into)
	case reflect.Pointer:
		into.Set(reflect.New(into.Type().Elem()))
		return decode(key, value, into.Elem())
	case reflect.Slice:
		items := asList(value)
		into.Set(reflect.MakeSlice(into.Type(), len(items), len(items)))
		for i, item := range items {
			if err := decode(key.with(i), item, into.Index(i)); err != nil {
				return err
			}
		}
	case reflect.String:
		text, ok := asText(value)
		if _, quoted := value.(string); !ok || !quoted && isOpaque(key) {
			return key.Errorf("needs one value, in double quotes")
		}
		if strings.TrimSpace(text) == "" { // A template's unset variable must not widen a rule.
			return key.Errorf("is empty; give a value, or remove the key")
		}
		into.SetString(text)
	case reflect.Int:
		text, _ := asText(value)
		number, err := strconv.Atoi(strings.TrimSpace(text))
		if err != nil {
			return key.Errorf("needs a whole number")
		}
		into.SetInt(int64(number))
	case reflect.Bool:
		truth, ok := asBool(value)
		if !ok {
			return key.Errorf("needs true or false")
		}
		into.SetBool(truth)
	}
	return nil
}

func decodeTable(key Key, value any, into reflect.Value) error {
	table, ok := value.(map[string]any)
	if !ok {
		return key.Errorf("needs a table of keys, under a heading in square brackets")
	}
	var known []string
	fields := make(map[string]reflect.Value)
	for _, field := range reflect.VisibleFields(into.Type()) {
		if name, _, _ := strings.Cut(field.Tag.Get("toml"), ","); name != "" {
			known, fields[name] = append(known, name), into.FieldByIndex(field.Index)
		}
	}
	seen := make(map[string]bool)
	for _, written := range slices.Sorted(maps.Keys(table)) {
		name := foldKey(written)
		field, ok := fields[name]
		switch {
		case !ok:
			return key.with(name).Errorf("unknown key; the keys here are %s", strings.Join(known, ", "))
		case seen[name]:
			return key.with(name).Errorf("is spelled in two ways; write it as %s throughout", name)
		}
		seen[name] = true
		if err := decode(key.with(name), table[written], field); err != nil {
			return err
		}
	}
	return nil
}

// isOpaque reports whether a key's value must be quoted. A bare 0x10 or 1_000 is a number in TOML, and would
// become a different secret or identifier.
func isOpaque(key Key) bool {
	name := key.String()
	return strings.HasSuffix(name, "secret") || strings.HasSuffix(name, "serial") || strings.HasSuffix(name, "naa")
}

// asList returns the items of an array. Any other value counts as a list of one.
func asList(value any) []any {
	switch value := value.(type) {
	case []any:
		return value
	case []map[string]any:
		items := make([]any, len(value))
		for i, table := range value {
			items[i] = table
		}
		return items
	}
	return []any{value}
}

func asText(value any) (string, bool) {
	if number, ok := value.(int64); ok {
		return strconv.FormatInt(number, 10), true
	}
	text, ok := value.(string)
	return text, ok
}

func asBool(value any) (truth, ok bool) {
	if truth, ok := value.(bool); ok {
		return truth, true
	}
	text, _ := asText(value)
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "true", "yes", "on", "1":
		return true, true
	case "false", "no", "off", "0":
		return false, true
	}
	return false, false
}
