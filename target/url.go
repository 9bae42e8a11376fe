package target

import (
	"maps"
	"slices"
	"strconv"
	"strings"
)

// URLs returns a URL for each portal, transport and disk of the configuration.
func (s *Server) URLs() (urls []string) {
	c := s.catalog.Load()
	for _, origin := range c.origins() {
		for _, t := range c.targets {
			for _, number := range slices.Sorted(maps.Keys(t.disks)) {
				urls = append(urls, diskURL(origin, t.Name, number))
			}
		}
	}
	return urls
}

// origins returns the start of a URL for each portal and transport.
func (c *catalog) origins() (origins []string) {
	for _, p := range c.portals {
		host := p.addr.Addr()
		if host.IsUnspecified() {
			host = p.typicalHost()
		}
		for _, transport := range p.transports {
			origins = append(origins, string(transport)+"://"+p.advertised(host))
		}
	}
	return origins
}

func diskURL(origin, target string, lun uint16) string {
	escape := strings.NewReplacer("%", "%25", "/", "%2F", "?", "%3F", "@", "%40")
	return origin + "/" + escape.Replace(target) + "/" + strconv.Itoa(int(lun))
}
