package iscsi

import (
	"slices"
	"strconv"
	"strings"
)

// Key is an operational key. Its value is a number; Yes and CRC32C are 1, No and None are 0.
type Key int

// The operational keys.
const (
	HeaderDigest Key = iota
	DataDigest
	MaxConnections
	InitialR2T
	ImmediateData
	MaxBurstLength
	FirstBurstLength
	DefaultTime2Wait
	DefaultTime2Retain
	MaxOutstandingR2T
	DataPDUInOrder
	DataSequenceInOrder
	ErrorRecoveryLevel
	IFMarker
	OFMarker
	ProtocolLevel
	TaskReporting
	RDMAExtensions
	InitiatorRecvDataSegmentLength
	TargetRecvDataSegmentLength
	MaxRecvDataSegmentLength
	keyCount
)

// The values of boolean keys and digests.
const (
	No  = 0
	Yes = 1
)

// rule is how two sides' values become one.
type rule byte

const (
	lower    rule = iota // For booleans, AND.
	higher               // For booleans, OR.
	choice               // The first of the offered list that the responder accepts.
	declared             // Each side states its own.
)

type keySpec struct {
	name        string
	rule        rule
	words       []string // The spellings of 0, 1, ...; nil for a number.
	least, most int
	standard    int // The value when nobody names the key.
}

const maxLength = 1<<24 - 1

func specOf(key Key) keySpec {
	boolean, digest := []string{"No", "Yes"}, []string{ValueNone, "CRC32C"}
	return [keyCount]keySpec{
		HeaderDigest:                   {"HeaderDigest", choice, digest, No, Yes, No},
		DataDigest:                     {"DataDigest", choice, digest, No, Yes, No},
		MaxConnections:                 {"MaxConnections", lower, nil, 1, 65535, 1},
		InitialR2T:                     {"InitialR2T", higher, boolean, No, Yes, Yes},
		ImmediateData:                  {"ImmediateData", lower, boolean, No, Yes, Yes},
		MaxBurstLength:                 {"MaxBurstLength", lower, nil, 512, maxLength, 262144},
		FirstBurstLength:               {"FirstBurstLength", lower, nil, 512, maxLength, 65536},
		DefaultTime2Wait:               {"DefaultTime2Wait", higher, nil, 0, 3600, 2},
		DefaultTime2Retain:             {"DefaultTime2Retain", lower, nil, 0, 3600, 20},
		MaxOutstandingR2T:              {"MaxOutstandingR2T", lower, nil, 1, 65535, 1},
		DataPDUInOrder:                 {"DataPDUInOrder", higher, boolean, No, Yes, Yes},
		DataSequenceInOrder:            {"DataSequenceInOrder", higher, boolean, No, Yes, Yes},
		ErrorRecoveryLevel:             {"ErrorRecoveryLevel", lower, nil, 0, 2, 0},
		IFMarker:                       {"IFMarker", lower, boolean, No, Yes, No},
		OFMarker:                       {"OFMarker", lower, boolean, No, Yes, No},
		ProtocolLevel:                  {"iSCSIProtocolLevel", lower, nil, 0, 31, 1},
		TaskReporting:                  {"TaskReporting", choice, []string{"RFC3720"}, 0, 0, 0},
		RDMAExtensions:                 {"RDMAExtensions", lower, boolean, No, Yes, No},
		InitiatorRecvDataSegmentLength: {"InitiatorRecvDataSegmentLength", lower, nil, 512, maxLength, LoginSegment},
		TargetRecvDataSegmentLength:    {"TargetRecvDataSegmentLength", lower, nil, 512, maxLength, LoginSegment},
		MaxRecvDataSegmentLength:       {"MaxRecvDataSegmentLength", declared, nil, 512, maxLength, LoginSegment},
	}[key]
}

func keyNamed(name string) (Key, bool) {
	for key := range keyCount {
		if specOf(key).name == name {
			return key, true
		}
	}
	return 0, false
}

// isIgnored reports whether a key is a declaration that needs no answer and changes nothing here.
func isIgnored(name string) bool {
	switch name {
	case KeyInitiatorAlias, KeyTargetAlias, KeyTargetAddress, KeyPortalGroupTag, "MaxOutstandingUnexpectedPDUs",
		"MaxAHSLength", "iSERHelloRequired", "TaggedBufferForSolicitedDataOnly":
		return true
	}
	return false
}

func (s keySpec) format(value int) string {
	if s.words != nil {
		return s.words[value]
	}
	return strconv.Itoa(value)
}

func (s keySpec) parse(text string) (int, bool) {
	if s.words != nil {
		value := slices.Index(s.words, text)
		return value, value >= 0
	}
	base := 10
	if digits, isHex := strings.CutPrefix(strings.ToLower(text), "0x"); isHex {
		text, base = digits, 16
	}
	value, err := strconv.ParseUint(text, base, 31)
	return int(value), err == nil && s.least <= int(value) && int(value) <= s.most
}

// settle returns the result of negotiating the peer's offer against own, the responder's value. For a choice, own
// is the highest value that the responder accepts.
func (s keySpec) settle(offer string, own int) (int, bool) {
	if s.rule == choice {
		for word := range strings.SplitSeq(offer, ",") {
			if value, ok := s.parse(word); ok && value <= own {
				return value, true
			}
		}
		return 0, false
	}
	value, ok := s.parse(offer)
	if s.rule == higher {
		return max(value, own), ok
	}
	return min(value, own), ok
}
