package iscsi

// Wishes holds one side's preferred value for each key. That side offers it, or uses it as the bound when it
// answers the peer's offer.
type Wishes [keyCount]int

// BaseWishes returns what both of our ends want on any transport: error recovery level 0, one
// connection, data in order, and nothing kept after a connection ends.
func BaseWishes() (w Wishes) {
	for key := range keyCount {
		w[key] = specOf(key).standard
	}
	w[DefaultTime2Wait], w[DefaultTime2Retain] = 0, 0
	w[MaxBurstLength] = 1 << 20
	return w
}

// Params is the outcome of a negotiation, as one side sees it.
type Params struct {
	Discovery                 bool
	RDMA                      bool
	HeaderDigest, DataDigest  bool
	InitialR2T, ImmediateData bool
	FirstBurst, MaxBurst      int
	// MaxSend and MaxReceive are the largest data segments that this side may send and must take.
	MaxSend, MaxReceive int
}

// LoginParams returns what holds until login has ended.
func LoginParams() Params {
	return Params{InitialR2T: true, MaxSend: LoginSegment, MaxReceive: LoginSegment}
}

// Negotiation settles the operational keys of one login, for either side.
type Negotiation struct {
	// Wishes may be changed for keys that have not been offered or answered yet.
	Wishes Wishes

	values           [keyCount]int // For a declared key, the peer's.
	offered, settled [keyCount]bool
}

// NewNegotiation starts with every key at its standard value.
func NewNegotiation(wishes Wishes) *Negotiation {
	n := &Negotiation{Wishes: wishes}
	for key := range keyCount {
		n.values[key] = specOf(key).standard
	}
	return n
}

// Offer adds our values for those of the keys that have not been negotiated yet.
func (n *Negotiation) Offer(to *Text, keys ...Key) {
	for _, key := range keys {
		spec := specOf(key)
		if n.offered[key] || n.settled[key] && spec.rule != declared {
			continue
		}
		n.offered[key] = true
		to.Add(spec.name, spec.format(n.Wishes[key]))
	}
}

// Receive processes the peer's text. It records the peer's answers to our offers, and adds our answers to the
// peer's offers.
func (n *Negotiation) Receive(from Text, answers *Text) error {
	n.limitFirstBurst(from)
	for _, pair := range from {
		key, known := keyNamed(pair.Key)
		switch {
		case !known:
			if !isIgnored(pair.Key) && !isRefusal(pair.Value) {
				answers.Add(pair.Key, refusalOf(pair.Key))
			}
		case n.settled[key]:
			return Violation("the key %s was sent twice", pair.Key)
		case isRefusal(pair.Value):
			n.settled[key] = true
		default:
			if err := n.settle(key, pair.Value, answers); err != nil {
				return err
			}
		}
	}
	return nil
}

// limitFirstBurst keeps our FirstBurstLength within the MaxBurstLength that the same text settles,
// whichever comes first in it. RFC 7143 section 13.14 requires that, and Linux checks it.
func (n *Negotiation) limitFirstBurst(from Text) {
	spec := specOf(MaxBurstLength)
	for _, pair := range from {
		if pair.Key != spec.name {
			continue
		}
		if maxBurst, ok := spec.settle(pair.Value, n.Wishes[MaxBurstLength]); ok {
			n.Wishes[FirstBurstLength] = min(n.Wishes[FirstBurstLength], maxBurst)
		}
	}
}

func (n *Negotiation) settle(key Key, text string, answers *Text) error {
	n.settled[key] = true
	spec := specOf(key)
	if spec.rule != declared && !n.offered[key] {
		value, ok := spec.settle(text, n.Wishes[key])
		if !ok {
			answers.Add(spec.name, ValueReject)
			return nil
		}
		n.values[key] = value
		answers.Add(spec.name, spec.format(value))
		return nil
	}
	value, ok := spec.parse(text)
	if ok && spec.rule != declared {
		// Some targets answer with their own value instead of the result, so apply the key's rule here.
		value, ok = spec.settle(text, n.Wishes[key])
	}
	if !ok {
		return Violation("%s=%.40q is not a valid value here", spec.name, text)
	}
	n.values[key] = value
	return nil
}

func isRefusal(value string) bool {
	return value == ValueReject || value == ValueIrrelevant || value == ValueNotUnderstood
}

// refusalOf answers a key that we do not negotiate.
func refusalOf(name string) string {
	if name == "IFMarkInt" || name == "OFMarkInt" {
		return ValueReject // RFC 7143 section 13.25 forbids NotUnderstood for these.
	}
	return ValueNotUnderstood
}

// Params returns the outcome so far, for the target's side or the initiator's.
func (n *Negotiation) Params(isTarget bool) Params {
	p := Params{
		RDMA:          n.values[RDMAExtensions] == Yes,
		HeaderDigest:  n.values[HeaderDigest] == Yes,
		DataDigest:    n.values[DataDigest] == Yes,
		InitialR2T:    n.values[InitialR2T] == Yes,
		ImmediateData: n.values[ImmediateData] == Yes,
		MaxBurst:      n.values[MaxBurstLength],
		FirstBurst:    min(n.values[FirstBurstLength], n.values[MaxBurstLength]),
		MaxSend:       n.values[MaxRecvDataSegmentLength],
		MaxReceive:    LoginSegment,
	}
	if n.offered[MaxRecvDataSegmentLength] {
		p.MaxReceive = n.Wishes[MaxRecvDataSegmentLength]
	}
	if p.RDMA {
		p.MaxSend, p.MaxReceive = n.values[TargetRecvDataSegmentLength], n.values[InitiatorRecvDataSegmentLength]
		if isTarget {
			p.MaxSend, p.MaxReceive = p.MaxReceive, p.MaxSend
		}
	}
	return p
}

// Renegotiate answers the keys of a text request. After login only a new receive limit is allowed,
// which it stores in p.
func (p *Params) Renegotiate(from Text, answers *Text) {
	for _, pair := range from {
		key, known := keyNamed(pair.Key)
		switch {
		case known && key == MaxRecvDataSegmentLength:
			if value, ok := specOf(key).parse(pair.Value); !ok {
				answers.Add(pair.Key, ValueReject)
			} else if !p.RDMA {
				p.MaxSend = value
			}
		case known:
			answers.Add(pair.Key, ValueReject)
		case !isIgnored(pair.Key):
			answers.Add(pair.Key, refusalOf(pair.Key))
		}
	}
}

// Unsolicited returns how many bytes of a write may be sent without an R2T: immediate in the command's own data
// segment, and total with unsolicited Data-Out PDUs included.
func (p *Params) Unsolicited(length int) (immediate, total int) {
	if p.ImmediateData {
		immediate = min(length, p.FirstBurst, p.MaxSend)
	}
	if p.InitialR2T {
		return immediate, immediate
	}
	return immediate, min(length, p.FirstBurst)
}
