// Package rbd serves a Ceph RBD image as a disk. Call [Open], and give the result to a target as a disk's
// backend. It needs librbd, and the build tag ceph.
//
// Several servers, called gateways, can open the same image. The one that holds the image's exclusive lock is
// active and does the I/O, and the others stand by:
//
//   - They share their list and the disk's reservations in one value on the image's header object.
//   - They reach each other with RADOS watch and notify, so they need no network of their own.
//   - If the active gateway does not answer, another breaks its lock and blocklists its session. Ceph
//     then refuses all that it still sends, and it comes back as a standby with a new session.
package rbd

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goiser/goiser/target/backend"
)

// ErrNoImage says that the pool has no image of that name.
var ErrNoImage = errors.New("there is no such image")

// Options say how to reach an image.
type Options struct {
	// ReadOnly takes no lock, and joins no gateways. The size is fixed at Open.
	ReadOnly bool
	// ConfigFile defaults to $CEPH_CONF, or else /etc/ceph/ceph.conf.
	ConfigFile string
	// User is the Ceph client, with or without "client."; the default is admin.
	User string
	// Keyring is the file with the user's key, if not the configured one.
	Keyring string
}

// Open opens pool/image or pool/namespace/image, or fails within 15 seconds.
// Unless it is read-only the backend is a backend.Shared, which does no I/O
// before Join. A read-only one can be a snapshot, as in pool/image@snapshot.
func Open(spec string, options Options) (backend.Backend, error) {
	path, snapshot, isSnapshot := strings.Cut(spec, "@")
	parts := strings.Split(path, "/")
	switch {
	case len(parts) < 2 || len(parts) > 3 || slices.Contains(parts, "") || strings.Contains(spec, "\x00") || isSnapshot && snapshot == "":
		return nil, fmt.Errorf("%q is not the name of an RBD image: write pool/image or pool/namespace/image", spec)
	case isSnapshot && !options.ReadOnly:
		return nil, fmt.Errorf("%q is a snapshot: serve it read-only, or write pool/image", spec)
	}
	at := location{pool: parts[0], image: parts[len(parts)-1], snapshot: snapshot, Options: options}
	if len(parts) == 3 {
		at.namespace = parts[1]
	}
	b, err := open(at)
	if err != nil {
		return nil, fmt.Errorf("cannot open RBD image %q: %w", spec, err)
	}
	return b, nil
}

// location is all that it takes to find an image.
type location struct {
	pool, namespace, image string
	snapshot               string // Empty for the image itself.
	Options
}
