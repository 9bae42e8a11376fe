package iscsi

import (
	"bytes"
	"slices"
	"strings"
)

// The keys that are not negotiated as operational parameters.
const (
	KeyInitiatorName  = "InitiatorName"
	KeyInitiatorAlias = "InitiatorAlias"
	KeyTargetName     = "TargetName"
	KeyTargetAlias    = "TargetAlias"
	KeyTargetAddress  = "TargetAddress"
	KeyPortalGroupTag = "TargetPortalGroupTag"
	KeySessionType    = "SessionType"
	KeySendTargets    = "SendTargets"
	KeyAuthMethod     = "AuthMethod"
	KeyCHAPAlgorithm  = "CHAP_A"
	KeyCHAPIdentifier = "CHAP_I"
	KeyCHAPChallenge  = "CHAP_C"
	KeyCHAPName       = "CHAP_N"
	KeyCHAPResponse   = "CHAP_R"
)

// The values with a fixed meaning.
const (
	ValueNone          = "None"
	ValueCHAP          = "CHAP"
	ValueAll           = "All"
	ValueNormal        = "Normal"
	ValueDiscovery     = "Discovery"
	ValueReject        = "Reject"
	ValueIrrelevant    = "Irrelevant"
	ValueNotUnderstood = "NotUnderstood"
)

const (
	// LoginSegment is the largest data segment until login has ended.
	LoginSegment = 8192
	// MaxLoginText is the most text that one login or text request may add up to over its PDUs.
	MaxLoginText = 64 << 10
	// MaxLoginRounds is the most requests that one login may take.
	MaxLoginRounds = 32

	maxKeyLength = 63
)

// Pair is one key=value.
type Pair struct{ Key, Value string }

// Text is the content of a login or text exchange, in order.
type Text []Pair

// ParseText decodes a data segment, or several joined. Its errors quote no values: they may be secret.
func ParseText(data []byte) (Text, error) {
	var text Text
	for item := range bytes.SplitSeq(data, []byte{0}) {
		if len(item) == 0 {
			continue
		}
		key, value, found := strings.Cut(string(item), "=")
		if !found || key == "" || len(key) > maxKeyLength {
			return nil, Violation("text item %d is not of the form key=value", len(text)+1)
		}
		text = append(text, Pair{key, value})
	}
	return text, nil
}

// Add appends a pair.
func (t *Text) Add(key, value string) { *t = append(*t, Pair{key, value}) }

// Take removes the first pair with the key, and returns its value.
func (t *Text) Take(key string) (value string, found bool) {
	i := slices.IndexFunc(*t, func(p Pair) bool { return p.Key == key })
	if i < 0 {
		return "", false
	}
	value = (*t)[i].Value
	*t = slices.Delete(*t, i, i+1)
	return value, true
}

// Bytes returns the wire form.
func (t Text) Bytes() []byte {
	var data []byte
	for _, p := range t {
		data = append(data, p.Key+"="+p.Value+"\x00"...)
	}
	return data
}

// ListHas reports whether a comma-separated list of values has one.
func ListHas(list, value string) bool {
	return slices.Contains(strings.Split(list, ","), value)
}
