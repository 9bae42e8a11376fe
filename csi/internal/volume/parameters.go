package volume

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

// defaultFailAfter is the same as the default of iser-init attach --fail-after.
const defaultFailAfter = 2 * time.Minute

// Parameters are those of a StorageClass. They are also each of its volumes' context.
type Parameters struct {
	Pool      string
	BlockSize int
	Limit     api.Limit
	Transport initiator.Transport
	// Portals are HOST or HOST:PORT, each perhaps with a scheme that overrides Transport.
	Portals   []string
	FailAfter time.Duration
}

// IsKubernetesKey reports whether a parameter is one that Kubernetes or a sidecar has added.
func IsKubernetesKey(key string) bool {
	return strings.HasPrefix(key, "csi.storage.k8s.io/") || strings.HasPrefix(key, "storage.kubernetes.io/")
}

// ParseParameters refuses any parameter that it does not know, so that a misspelt one is not lost.
func ParseParameters(given map[string]string) (Parameters, error) {
	p := Parameters{Transport: initiator.ISER, FailAfter: defaultFailAfter}
	for _, key := range slices.Sorted(maps.Keys(given)) {
		if IsKubernetesKey(key) {
			continue
		}
		if err := p.set(key, strings.TrimSpace(given[key])); err != nil {
			return p, status.Errorf(codes.InvalidArgument, "the StorageClass's parameter %q: %v", key, err)
		}
	}
	return p, nil
}

func (p *Parameters) set(key, value string) (err error) {
	var size cli.Size
	switch key {
	case "pool":
		p.Pool = value
	case "blockSize":
		size, err = cli.ParseSize(value)
		p.BlockSize = int(size)
	case "bandwidth":
		size, err = cli.ParseSize(value)
		p.Limit.Bandwidth = int64(size)
	case "iops":
		p.Limit.IOPS, err = strconv.ParseInt(value, 10, 64)
		if err != nil || p.Limit.IOPS < 0 {
			return fmt.Errorf("%q is not a count; write one like 5000", value)
		}
	case "transport":
		p.Transport = initiator.Transport(strings.ToLower(value))
		if !slices.Contains([]initiator.Transport{initiator.ISER, initiator.ISERTCP, initiator.TCP}, p.Transport) {
			return fmt.Errorf("%q is not a transport; use iser, iser+tcp or iscsi", value)
		}
	case "portals":
		p.Portals = strings.Fields(strings.ReplaceAll(value, ",", " "))
		_, err = p.origins()
	case "failAfter":
		err = (*cli.Timeout)(&p.FailAfter).Set(value)
	default:
		return errors.New("there is none of that name; use pool, transport, portals, failAfter, blockSize, iops or bandwidth")
	}
	return err
}

// origins returns a URL without a target for each portal.
func (p Parameters) origins() (origins []initiator.URL, err error) {
	for _, portal := range p.Portals {
		if strings.Contains(portal, "@") { // Quoting it could show a secret.
			return nil, errors.New("a portal takes no credentials; the driver gives each node its own")
		}
		if !strings.Contains(portal, "://") {
			portal = string(p.Transport) + "://" + portal
		}
		url, err := initiator.ParseURL(portal)
		if err != nil {
			return nil, err
		}
		if url.Target != "" {
			return nil, fmt.Errorf("%q is more than a portal; write one like 192.0.2.1 or iscsi://192.0.2.1:3260", portal)
		}
		origins = append(origins, url)
	}
	return origins, nil
}

// URLs returns the paths to an export: through the portals that are given, or else through all of the
// target's that take the transport.
func (p Parameters) URLs(export api.Export) (urls []string, err error) {
	origins, err := p.origins()
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	for _, url := range origins {
		url.Target, url.LUN = export.Target, int(export.LUN)
		urls = append(urls, url.String())
	}
	for _, url := range export.URLs {
		if len(origins) == 0 && strings.HasPrefix(url, string(p.Transport)+"://") {
			urls = append(urls, url)
		}
	}
	if len(urls) == 0 {
		return nil, status.Errorf(codes.FailedPrecondition, "the target has no portal for %s, only %s; give it one, or use a StorageClass with another transport",
			p.Transport, strings.Join(export.URLs, " "))
	}
	return urls, nil
}
