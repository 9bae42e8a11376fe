package volume

import (
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/internal/cli"
)

// The keys of a publish context. Kubernetes stores them, so they never change.
const (
	keyHost      = "host"
	keyURLs      = "urls"
	keyCHAPUser  = "chapUser"
	keyFailAfter = "failAfter"
)

// Publication is what the controller tells a node of a volume that it has exported to it. Nothing in
// it is secret.
type Publication struct {
	Host      string        `json:"host"`
	URLs      []string      `json:"urls"`
	CHAPUser  string        `json:"chap_user"`
	FailAfter time.Duration `json:"fail_after_ns"`
}

// Context returns the publication as a publish context.
func (p Publication) Context() map[string]string {
	return map[string]string{keyHost: p.Host, keyURLs: strings.Join(p.URLs, " "), keyCHAPUser: p.CHAPUser, keyFailAfter: p.FailAfter.String()}
}

// ParsePublication reads a publish context.
func ParsePublication(context map[string]string) (Publication, error) {
	p := Publication{Host: context[keyHost], URLs: strings.Fields(context[keyURLs]), CHAPUser: context[keyCHAPUser]}
	err := (*cli.Timeout)(&p.FailAfter).Set(context[keyFailAfter])
	if err != nil || p.Host == "" || len(p.URLs) == 0 || p.CHAPUser == "" {
		return p, status.Error(codes.InvalidArgument, "the request lacks the controller's publish context; the CSIDriver must have attachRequired: true")
	}
	return p, nil
}

// SameExport reports whether two publications lead to a disk in the same way.
func (p Publication) SameExport(other Publication) bool {
	return p.CHAPUser == other.CHAPUser && slices.Equal(p.URLs, other.URLs)
}
