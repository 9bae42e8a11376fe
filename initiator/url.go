package initiator

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// Transport is a way to carry iSCSI, named as in a URL's scheme.
type Transport = iscsi.Transport

// The transports.
const (
	TCP     = iscsi.TCP     // iSCSI on TCP.
	ISER    = iscsi.ISER    // iSER on an RDMA device.
	ISERTCP = iscsi.ISERTCP // iSER on the built-in iWARP provider.
)

// Credentials are a CHAP name and its secret. The zero value means none.
type Credentials = iscsi.Credentials

// NoLUN is the LUN of a URL that names only a portal or a target.
const NoLUN = -1

// URL names a portal, a target or a disk.
type URL struct {
	Transport Transport
	// Host is a name, or an IP address without brackets.
	Host string
	Port uint16
	// Target is empty if the URL names only a portal.
	Target string
	LUN    int
	// CHAP proves the initiator to the target, and TargetCHAP the target to the initiator.
	CHAP, TargetCHAP Credentials

	headerDigest, dataDigest digest
	algorithm                iscsi.Algorithm // Empty leaves the choice to the target.
}

// digest is a URL's demand for a digest. Empty leaves it to the target.
type digest string

const (
	digestNone   digest = "none"
	digestCRC32C digest = "crc32c"
)

const (
	urlForm      = "scheme://[user%secret@]host[:port]/target/lun"
	maxURLLength = 4096
)

var (
	hostName = regexp.MustCompile(`^[\w][\w.-]{0,253}$`)
	// A secret may hold a question mark, so arguments begin only at one that a known name follows.
	firstArgument = regexp.MustCompile(`\?((target_user|target_password|header_digest|data_digest|auth)=|(force_usn|iser)($|[=&]))`)
)

// ParseURL reads scheme://[user[%secret]@]host[:port][/target[/lun]][?arguments], as libiscsi writes
// it. Its errors quote nothing: in a malformed URL any part may be a secret.
func ParseURL(text string) (URL, error) {
	u := URL{Port: iscsi.DefaultPort, LUN: NoLUN}
	if err := u.parse(strings.TrimSpace(text)); err != nil {
		return URL{}, fmt.Errorf("bad URL: %w", err)
	}
	return u, nil
}

func (u *URL) parse(text string) (err error) {
	if len(text) > maxURLLength {
		return fmt.Errorf("it has %d bytes; use at most %d", len(text), maxURLLength)
	}
	scheme, rest, found := strings.Cut(text, "://")
	if u.Transport, err = iscsi.ParseTransport(scheme); err != nil || !found {
		return errors.New("begin it with iscsi://, iser:// or iser+tcp://, as in " + urlForm)
	}
	var arguments string
	if at := firstArgument.FindStringIndex(rest); at != nil {
		rest, arguments = rest[:at[0]], rest[at[0]+1:]
	}
	rest = strings.TrimSuffix(u.takeCredentials(rest), "?")
	if strings.Contains(rest, "?") {
		return errUnknownArgument
	}
	portal, path, _ := strings.Cut(rest, "/")
	if u.Host, u.Port, err = parsePortal(portal); err != nil {
		return err
	}
	if err := u.parsePath(strings.TrimSuffix(path, "/")); err != nil {
		return err
	}
	return u.parseArguments(arguments)
}

func (u *URL) takeCredentials(text string) (rest string) {
	at := strings.LastIndexByte(text, '@')
	if at < 0 {
		return text
	}
	user, secret, found := strings.Cut(text[:at], "%")
	if !found {
		user, secret, _ = strings.Cut(text[:at], ":")
	}
	u.CHAP = Credentials{User: user, Secret: secret}
	return text[at+1:]
}

func parsePortal(portal string) (string, uint16, error) {
	host, portText, err := net.SplitHostPort(portal)
	if err != nil {
		host, portText, err = net.SplitHostPort(portal + ":" + strconv.Itoa(iscsi.DefaultPort))
	}
	_, addressErr := netip.ParseAddr(host)
	if err != nil || addressErr != nil && !hostName.MatchString(host) || iscsi.CheckName(host) != nil || strings.ContainsAny(host, "@?/") {
		return "", 0, errors.New("the host is missing or malformed; give a name or an address, with IPv6 in brackets")
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || port == 0 {
		return "", 0, errors.New("the port is malformed; give a number from 1 to 65535")
	}
	return host, uint16(port), nil
}

func (u *URL) parsePath(path string) (err error) {
	if path == "" {
		return nil
	}
	if slash := strings.LastIndexByte(path, '/'); slash >= 0 {
		lun, err := strconv.ParseUint(path[slash+1:], 10, 16)
		if err != nil || lun > scsi.MaxLUN {
			return fmt.Errorf("the LUN is malformed; end the URL with a number from 0 to %d", scsi.MaxLUN)
		}
		path, u.LUN = path[:slash], int(lun)
	}
	if u.Target, err = url.PathUnescape(path); err != nil {
		return errors.New("the target name has a stray %; write it as %25")
	}
	if iscsi.CheckName(u.Target) != nil {
		return fmt.Errorf("the target name is unusable; give 1 to %d printable bytes with no space", iscsi.MaxNameLength)
	}
	return nil
}

var errUnknownArgument = errors.New("an argument is unknown; use target_user, target_password, header_digest, data_digest or auth")

func (u *URL) parseArguments(arguments string) (err error) {
	for argument := range strings.SplitSeq(arguments, "&") {
		switch name, value, _ := strings.Cut(argument, "="); name {
		case "target_user":
			u.TargetCHAP.User = value
		case "target_password":
			u.TargetCHAP.Secret = value
		case "header_digest":
			u.headerDigest, err = parseDigest(name, value)
		case "data_digest":
			u.dataDigest, err = parseDigest(name, value)
		case "auth":
			u.algorithm, err = parseAlgorithm(value)
		case "iser":
			if u.Transport == TCP {
				u.Transport = ISER
			}
		case "", "force_usn": // The disk's identity is always checked.
		default:
			err = errUnknownArgument
		}
		if err != nil {
			return err
		}
	}
	if u.Transport != TCP && (u.headerDigest == digestCRC32C || u.dataDigest == digestCRC32C) {
		return errors.New("iSER has no digests; remove the argument, or use iscsi://")
	}
	return nil
}

func parseDigest(name, value string) (digest, error) {
	if d := digest(strings.ToLower(value)); d == digestNone || d == digestCRC32C {
		return d, nil
	}
	return "", fmt.Errorf("%s has an unknown value; use crc32c or none", name)
}

func parseAlgorithm(name string) (iscsi.Algorithm, error) {
	switch strings.ReplaceAll(strings.ToLower(name), "-", "") {
	case "md5":
		return iscsi.MD5, nil
	case "sha1":
		return iscsi.SHA1, nil
	case "sha256":
		return iscsi.SHA256, nil
	case "sha3256":
		return iscsi.SHA3256, nil
	}
	return "", errors.New("auth has an unknown value; use md5, sha1, sha-256 or sha3-256")
}

// Address returns host:port.
func (u URL) Address() string { return net.JoinHostPort(u.Host, strconv.Itoa(int(u.Port))) }

// String returns the URL without its credentials and arguments, so it is safe to show.
func (u URL) String() string {
	text := string(u.Transport) + "://" + u.Address()
	if u.Target != "" {
		text += "/" + strings.ReplaceAll(url.PathEscape(u.Target), "@", "%40")
	}
	if u.LUN != NoLUN {
		text += "/" + strconv.Itoa(u.LUN)
	}
	return text
}

// portal returns the URL of the portal alone.
func (u URL) portal() URL {
	u.Target, u.LUN = "", NoLUN
	return u
}
