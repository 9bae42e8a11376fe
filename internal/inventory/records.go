package inventory

import (
	"cmp"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// recordVersion is the format version of every record in this file. Records do not use the API's types, so that
// those can grow without changing what is stored. test/compat has a fixture of each version.
const recordVersion = 1

// record is what is stored for one object.
type record interface {
	id() recordID
	Validate() error
}

// imageRecord is a disk or a snapshot.
type imageRecord struct {
	// Name is DISK or DISK@SNAPSHOT.
	Name      string      `json:"name"`
	Pool      string      `json:"pool"`
	Size      int64       `json:"size"`
	BlockSize int         `json:"block_size"`
	Serial    string      `json:"serial"`
	NAA       string      `json:"naa"`
	Created   time.Time   `json:"created"`
	Limit     storedLimit `json:"limit,omitzero"`
	// From is the snapshot that a disk was cloned from, and FromSize the size of that.
	From     string `json:"from,omitempty"`
	FromSize int64  `json:"from_size,omitempty"`
	// Filesystem is the ID of the filesystem that a disk was made on. It is empty for clones and for disks in
	// Ceph.
	Filesystem string `json:"filesystem,omitempty"`
	// Group is the same in snapshots that were taken at one instant, and in no others.
	Group string `json:"group,omitempty"`
	// GrowTo is set to the new size while the disk is growing. RevertTo is set to the snapshot's name, without the
	// disk's, while the disk is being reverted.
	GrowTo   int64  `json:"grow_to,omitempty"`
	RevertTo string `json:"revert_to,omitempty"`
}

const naaLength = 16

// newImageRecord returns a record with an identity that no other disk has had.
func newImageRecord(id pool.Image, poolName string, size int64, blockSize int) imageRecord {
	naa := make([]byte, naaLength)
	_, _ = rand.Read(naa) // It never fails.
	// This is format 6, with a company ID that is marked as locally assigned.
	naa[0], naa[1] = 0x60, 0x20|naa[1]&0x0f
	return imageRecord{
		Name: id.String(), Pool: poolName, Size: size, BlockSize: blockSize,
		Serial: hex.EncodeToString(naa[6:]), NAA: hex.EncodeToString(naa), Created: time.Now().UTC(),
	}
}

func (r imageRecord) id() recordID { return recordID{imageFolder, r.Name} }

func (r imageRecord) Validate() error {
	_, err := parseImage(r.Name)
	if naa, notHex := hex.DecodeString(r.NAA); notHex != nil || len(naa) != naaLength || r.Serial == "" {
		err = cmp.Or(err, errors.New("it has no valid identity"))
	}
	if r.RevertTo != "" {
		err = cmp.Or(err, checkName("snapshot", r.RevertTo))
	}
	if err = cmp.Or(err, checkName("pool", r.Pool), checkBlockSize(r.BlockSize), r.Limit.check()); err != nil {
		return err
	}
	return cmp.Or(checkSize(r.Size, r.BlockSize), checkSize(cmp.Or(r.GrowTo, r.Size), r.BlockSize))
}

type storedLimit struct {
	IOPS      int64 `json:"iops,omitempty"`
	Bandwidth int64 `json:"bandwidth,omitempty"`
}

type storedCredentials struct {
	User   string `json:"user"`
	Secret string `json:"secret"`
}

type hostRecord struct {
	Name               string            `json:"name"`
	Initiators         []string          `json:"initiators"`
	Networks           []netip.Prefix    `json:"networks,omitempty"`
	CHAP               storedCredentials `json:"chap,omitzero"`
	MutualCHAP         storedCredentials `json:"mutual_chap,omitzero"`
	PreviousCHAP       storedCredentials `json:"previous_chap,omitzero"`
	PreviousMutualCHAP storedCredentials `json:"previous_mutual_chap,omitzero"`
	Limit              storedLimit       `json:"limit,omitzero"`
}

func (r *hostRecord) id() recordID { return recordID{hostFolder, r.Name} }

func (r *hostRecord) Validate() error {
	if err := cmp.Or(checkName("host", r.Name), r.Limit.check()); err != nil {
		return err
	}
	switch longest := max(len(r.CHAP.Secret), len(r.MutualCHAP.Secret), len(r.PreviousCHAP.Secret), len(r.PreviousMutualCHAP.Secret)); {
	case len(r.Initiators) > maxInitiators:
		return api.TooLarge.Errorf("the host %q has %d initiator names; give at most %d", r.Name, len(r.Initiators), maxInitiators)
	case len(r.Networks) > maxNetworks:
		return api.TooLarge.Errorf("the host %q has %d networks; give at most %d", r.Name, len(r.Networks), maxNetworks)
	case longest > maxSecret:
		return api.TooLarge.Errorf("a secret of the host %q is too long; use at most %d bytes", r.Name, maxSecret)
	}
	if err := r.served().Check(); err != nil {
		return api.Invalid.Errorf("%v", err)
	}
	return nil
}

// served returns the host as the server takes it.
func (r *hostRecord) served() target.Host {
	return target.Host{
		Name: r.Name, Initiators: r.Initiators, Networks: r.Networks, Limit: target.Limit(r.Limit),
		CHAP: target.Credentials(r.CHAP), MutualCHAP: target.Credentials(r.MutualCHAP),
		PreviousCHAP: target.Credentials(r.PreviousCHAP), PreviousMutualCHAP: target.Credentials(r.PreviousMutualCHAP),
	}
}

// exportRecord is one LUN of a host: an export, or the note that an export has been removed.
type exportRecord struct {
	Host string `json:"host"`
	LUN  uint16 `json:"lun"`
	// Image is the name of the disk or snapshot. Serial distinguishes it from any other that has had that name.
	Image    string `json:"image,omitempty"`
	Serial   string `json:"serial,omitempty"`
	ReadOnly bool   `json:"read_only,omitempty"`
	Shared   bool   `json:"shared,omitempty"`
	// Freed is when the export was removed, and Initiators are those that its host had then.
	Freed      time.Time `json:"freed,omitzero"`
	Initiators []string  `json:"initiators,omitempty"`
}

func exportID(host string, lun uint16) recordID {
	return recordID{exportFolder, fmt.Sprintf("%s@%d", host, lun)}
}

func (r exportRecord) id() recordID { return exportID(r.Host, r.LUN) }

func (r exportRecord) Validate() error {
	err := checkName("host", r.Host)
	switch {
	case err != nil:
	case r.LUN > scsi.MaxLUN:
		err = fmt.Errorf("LUN %d is too high", r.LUN)
	case r.Freed.IsZero():
		_, err = parseImage(r.Image)
	}
	return err
}
