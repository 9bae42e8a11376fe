// Package api is a client for the management API of iser-target, with the types that the API exchanges. Get a
// [Client] from [Local] or [Remote]. To give a machine a disk, call [Client.CreateDisk], [Client.AddHost] and
// [Client.AddExport], and connect to one of the export's URLs.
package api

import (
	"net/netip"
	"time"
)

// Owner says where an object is defined. The API changes only its own.
type Owner string

// The owners.
const (
	OwnerAPI  Owner = "api"
	OwnerFile Owner = "file" // The configuration file, or the command line.
)

// Limit bounds the rate of I/O, across all sessions. Zero is no bound.
type Limit struct {
	IOPS int64 `json:"iops"`
	// Bandwidth is in bytes a second.
	Bandwidth int64 `json:"bandwidth"`
}

// LimitChange sets the parts of a [Limit] that are not nil, and leaves the others.
type LimitChange struct {
	IOPS      *int64 `json:"iops,omitempty"`
	Bandwidth *int64 `json:"bandwidth,omitempty"`
}

// Pool is where the API keeps disks: a folder, or a Ceph pool. Its sizes are in bytes.
type Pool struct {
	Name string `json:"name"`
	// Kind is "folder" or "ceph".
	Kind string `json:"kind"`
	// Snapshots says whether it can make snapshots and clones.
	Snapshots bool `json:"snapshots"`
	// Allocated and Free are those of its filesystem or Ceph pool. Provisioned is the sum of its disks' sizes.
	Allocated   int64 `json:"allocated"`
	Free        int64 `json:"free"`
	Provisioned int64 `json:"provisioned"`
	// Warning says that it is nearly full, or does not answer.
	Warning string `json:"warning,omitempty"`
}

// Disk is a disk of a pool, or one that the configuration lists.
type Disk struct {
	Name      string `json:"name"`
	Owner     Owner  `json:"owner"`
	Pool      string `json:"pool,omitempty"`
	Size      int64  `json:"size"`
	BlockSize int    `json:"block_size"`
	// Allocated is the bytes that it takes in its pool, shared ones included. It is nil in a list, and
	// where the pool cannot say.
	Allocated *int64 `json:"allocated,omitempty"`
	Serial    string `json:"serial"`
	NAA       string `json:"naa"`
	// From is the snapshot that it was cloned from, which may be gone.
	From    string    `json:"from,omitempty"`
	Created time.Time `json:"created,omitzero"`
	Limit   Limit     `json:"limit"`
	// Health is "ready", "stalled", "failed" or "missing", or "idle" for a disk that is closed because it
	// has no exports. Reason says what is wrong.
	Health  string   `json:"health"`
	Reason  string   `json:"reason,omitempty"`
	Exports []Export `json:"exports"`
	// Warnings are about the change that returned the disk.
	Warnings []string `json:"warnings,omitempty"`
}

// NewDisk asks for a disk. Asking again for one that exists as described is no error.
type NewDisk struct {
	Name string `json:"name"`
	// Pool defaults to that of From, or else to the only pool or the one called "default".
	Pool string `json:"pool,omitempty"`
	// Size is in bytes. A clone has that of its snapshot, unless this is larger.
	Size      int64 `json:"size,omitempty"`
	BlockSize int   `json:"block_size,omitempty"`
	// From is a snapshot to clone, as DISK@NAME.
	From  string `json:"from,omitempty"`
	Limit Limit  `json:"limit,omitzero"`
}

// NewSize asks for a disk to grow.
type NewSize struct {
	// Size is in bytes.
	Size int64 `json:"size"`
}

// Snapshot is a read-only image of a disk at one instant.
type Snapshot struct {
	// Name is DISK@NAME.
	Name    string    `json:"name"`
	Disk    string    `json:"disk"`
	Pool    string    `json:"pool"`
	Size    int64     `json:"size"`
	Created time.Time `json:"created"`
	Exports []Export  `json:"exports"`
}

// NewSnapshots asks for snapshots of one instant.
type NewSnapshots struct {
	// Names are each DISK@NAME.
	Names []string `json:"names"`
}

// TakenSnapshots is snapshots of one instant.
type TakenSnapshots struct {
	Snapshots []Snapshot `json:"snapshots"`
	// Pause is how long I/O was held for them.
	Pause    time.Duration `json:"pause_ns"`
	Warnings []string      `json:"warnings,omitempty"`
}

// Credentials are a CHAP user name and its secret. The API takes them, and never returns the secret.
type Credentials struct {
	User   string `json:"user"`
	Secret string `json:"secret"`
}

// HostSettings describes a host. Adding one that exists with the same settings is no error.
type HostSettings struct {
	Name       string   `json:"name"`
	Initiators []string `json:"initiators"`
	// Networks, if there are any, are the only ones that it may come from.
	Networks []netip.Prefix `json:"networks,omitempty"`
	// CHAP is what the host must prove, and MutualCHAP what the target then proves if asked. The previous
	// ones are accepted as well, while a secret is being changed.
	CHAP               Credentials `json:"chap,omitzero"`
	MutualCHAP         Credentials `json:"mutual_chap,omitzero"`
	PreviousCHAP       Credentials `json:"previous_chap,omitzero"`
	PreviousMutualCHAP Credentials `json:"previous_mutual_chap,omitzero"`
	Limit              Limit       `json:"limit,omitzero"`
}

// Host is a machine that disks can be exported to, or an initiator that a rule of the configuration names.
type Host struct {
	Name           string         `json:"name"`
	Owner          Owner          `json:"owner"`
	Initiators     []string       `json:"initiators"`
	Networks       []netip.Prefix `json:"networks"`
	CHAPUser       string         `json:"chap_user,omitempty"`
	MutualCHAPUser string         `json:"mutual_chap_user,omitempty"`
	// AcceptsPreviousSecret says that a change of secret is under way, so that the old one still gets in.
	AcceptsPreviousSecret bool     `json:"accepts_previous_secret,omitempty"`
	Limit                 Limit    `json:"limit"`
	Exports               []Export `json:"exports"`
	// Warnings are about the change that returned the host.
	Warnings []string `json:"warnings,omitempty"`
}

// NewExport asks for a disk or snapshot to be shown to a host. Asking again for the same is no error.
type NewExport struct {
	// Disk is a disk's name, or DISK@NAME for a snapshot, which is always read-only.
	Disk     string `json:"disk"`
	Host     string `json:"host"`
	ReadOnly bool   `json:"read_only,omitempty"`
	// Shared allows a writer beside another.
	Shared bool `json:"shared,omitempty"`
}

// Export is a disk or snapshot as a host sees it.
type Export struct {
	Disk     string `json:"disk"`
	Host     string `json:"host"`
	Target   string `json:"target"`
	LUN      uint16 `json:"lun"`
	ReadOnly bool   `json:"read_only"`
	Shared   bool   `json:"shared"`
	// URLs has one for each portal and transport.
	URLs []string `json:"urls"`
}

// ReloadOptions say how to reload.
type ReloadOptions struct {
	// Force allows another disk behind a LUN that a host is logged in to, for this reload only.
	Force bool
	// DryRun reports what the reload would do, and changes nothing.
	DryRun bool
}

// ReloadReport says what a reload did.
type ReloadReport struct {
	Changes  []string `json:"changes"`
	Warnings []string `json:"warnings"`
}
