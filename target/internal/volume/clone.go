package volume

// Clonable returns the part of a range that may be able to share the blocks of a source's range of
// the same length, which starts at sourceOffset. It is empty if no part can.
//
// Both volumes must be in one failure domain. A clone holds locks on both, so a stall of one would
// otherwise spread to the other's domain.
func (v *Volume) Clonable(r Range, source *Volume, sourceOffset int64) Range {
	unit, distance := int64(v.properties.AllocationUnit), r.Offset-sourceOffset
	overlap := source == v && max(distance, -distance) < r.Length
	if v.file == nil || source.file == nil || v.properties.FailureDomain != source.properties.FailureDomain ||
		unit == 0 || distance%unit != 0 || overlap {
		return Range{}
	}
	start, end := (r.Offset+unit-1)/unit*unit, r.End()/unit*unit
	if start >= end {
		return Range{}
	}
	return Range{start, end - start}
}

// Clone makes a range from Clonable share the source's blocks, and reports whether it did. The caller
// holds a lock on both ranges. If it did not, the caller copies the bytes, which finds and reports
// any fault of the storage.
func (v *Volume) Clone(r Range, source *Volume, sourceOffset int64) bool {
	return source.Call(func() error {
		return v.Call(func() error { return v.file.CloneAt(source.file, sourceOffset, r.Offset, r.Length) })
	}) == nil
}
