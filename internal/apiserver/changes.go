package apiserver

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/goiser/goiser/internal/config"
)

// describeSettings returns a line for each difference, as a reload prints them.
func describeSettings(old, next config.API) (changes []string) {
	switch {
	case old.Listen == next.Listen:
	case old.Listen == "":
		changes = append(changes, "added the API on "+next.Listen)
	case next.Listen == "":
		changes = append(changes, "removed the API from "+old.Listen)
	default:
		changes = append(changes, fmt.Sprintf("moved the API from %s to %s", old.Listen, next.Listen))
	}
	if old.ClientCAFile != next.ClientCAFile {
		changes = append(changes, "changed the API's client_ca")
	}
	find := func(tokens []config.Token, name string) int {
		return slices.IndexFunc(tokens, func(t config.Token) bool { return t.Name == name })
	}
	for _, token := range old.Tokens {
		if find(next.Tokens, token.Name) < 0 {
			changes = append(changes, "removed the API token "+token.Name)
		}
	}
	for _, token := range next.Tokens {
		if i := find(old.Tokens, token.Name); i < 0 {
			changes = append(changes, "added the API token "+token.Name)
		} else if old.Tokens[i] != token {
			changes = append(changes, "changed the API token "+token.Name)
		}
	}
	return changes
}

// describeCertificates returns a line for each of the files that differs from the one in effect.
func (n *network) describeCertificates(files certificates) (changes []string) {
	if old := n.certificate.Load(); old != nil && files.server != nil && !slices.EqualFunc(old.Certificate, files.server.Certificate, bytes.Equal) {
		changes = append(changes, "changed the API's certificate")
	}
	if old := n.access.Load(); old != nil && old.authorities != nil && files.authorities != nil && !old.authorities.Equal(files.authorities) {
		changes = append(changes, "changed the authorities of the API's client certificates")
	}
	return changes
}
