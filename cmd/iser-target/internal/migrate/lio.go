package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
)

// lioConfig is the part of saveconfig.json that matters here.
type lioConfig struct {
	Fabrics []struct {
		Enabled      bool   `json:"discovery_enable_auth"`
		User         string `json:"discovery_userid"`
		Secret       string `json:"discovery_password"`
		MutualUser   string `json:"discovery_mutual_userid"`
		MutualSecret string `json:"discovery_mutual_password"`
	} `json:"fabric_modules"`
	Objects []lioObject `json:"storage_objects"`
	Targets []struct {
		Fabric string     `json:"fabric"`
		Name   string     `json:"wwn"`
		Groups []lioGroup `json:"tpgs"`
	} `json:"targets"`
}

type lioObject struct {
	Plugin     string     `json:"plugin"`
	Name       string     `json:"name"`
	Path       string     `json:"dev"`
	Size       int64      `json:"size"`
	Serial     string     `json:"wwn"`
	ReadOnly   bool       `json:"readonly"`
	Null       bool       `json:"nullio"`
	WriteBack  bool       `json:"write_back"`
	ALUA       []struct{} `json:"alua_tpgs"`
	Attributes struct {
		BlockSize  int `json:"block_size"`
		Protection int `json:"pi_prot_type"`
	} `json:"attributes"`
}

// lioGroup is a target portal group. Each has its own LUNs and access.
type lioGroup struct {
	lioAuth
	Tag        int               `json:"tag"`
	Enabled    *bool             `json:"enable"`
	Parameters map[string]string `json:"parameters"`
	Attributes struct {
		Authentication *int `json:"authentication"`
		DemoMode       int  `json:"generate_node_acls"`
		DemoReadOnly   *int `json:"demo_mode_write_protect"`
	} `json:"attributes"`
	LUNs []struct {
		Index  int    `json:"index"`
		Object string `json:"storage_object"`
	} `json:"luns"`
	ACLs    []lioACL `json:"node_acls"`
	Portals []struct {
		Address string `json:"ip_address"`
		Port    uint16 `json:"port"`
		ISER    bool   `json:"iser"`
	} `json:"portals"`
}

type lioACL struct {
	lioAuth
	Initiator  string `json:"node_wwn"`
	Attributes struct {
		Authentication int `json:"authentication"`
	} `json:"attributes"`
	LUNs []lioMapping `json:"mapped_luns"`
}

type lioMapping struct {
	Seen     int  `json:"index"`
	LUN      int  `json:"tpg_lun"`
	ReadOnly bool `json:"write_protect"`
}

type lioAuth struct {
	User         string `json:"chap_userid"`
	Secret       string `json:"chap_password"`
	MutualUser   string `json:"chap_mutual_userid"`
	MutualSecret string `json:"chap_mutual_password"`
}

func (a lioAuth) ours() config.Auth {
	return config.Auth{User: a.User, Secret: a.Secret, MutualUser: a.MutualUser, MutualSecret: a.MutualSecret}
}

func (im *importer) readLIO(text string) error {
	var lio lioConfig
	if err := im.decodeJSON(text, &lio); err != nil {
		return err
	}
	for _, f := range lio.Fabrics {
		if !f.Enabled {
			continue
		}
		if f.User == "" {
			return fmt.Errorf("%s: discovery needs CHAP and has no user; set discovery_userid, or clear discovery_enable_auth", im.path)
		}
		im.result.Config.Discovery = lioAuth{f.User, f.Secret, f.MutualUser, f.MutualSecret}.ours()
	}
	objects, unused := make(map[string]lioObject), make(map[string]bool)
	for _, object := range lio.Objects {
		objects[object.path()], unused[object.path()] = object, true
	}
	for _, t := range lio.Targets {
		if fold(t.Fabric) != "iscsi" {
			im.note("%s: left out, as its fabric is %q", t.Name, t.Fabric)
			continue
		}
		for _, group := range t.Groups {
			for _, lun := range group.LUNs {
				delete(unused, lun.Object)
			}
		}
		im.lioTarget(t.Name, t.Groups, objects)
	}
	for _, object := range lio.Objects {
		if unused[object.path()] {
			im.note("%s: left out, as no iSCSI target has it", object.path())
		}
	}
	im.note("LIO's tuning (queue depths, timeouts, burst lengths, emulate_* attributes) is not carried over")
	return nil
}

func (o lioObject) path() string { return "/backstores/" + fold(o.Plugin) + "/" + o.Name }

func fold(word string) string { return strings.ToLower(strings.TrimSpace(word)) }

// lioTarget keeps the first portal group that serves anything, and the portals of those like it.
func (im *importer) lioTarget(name string, groups []lioGroup, objects map[string]lioObject) {
	var first *export
	for _, group := range slices.SortedStableFunc(slices.Values(groups), func(a, b lioGroup) int { return cmp.Compare(a.Tag, b.Tag) }) {
		if group.Enabled != nil && !*group.Enabled || len(group.LUNs) == 0 || len(group.Portals) == 0 {
			im.note("%s: portal group %d is left out, as it is disabled, or has no LUN or no portal", name, group.Tag)
			continue
		}
		switch e := im.lioGroup(name, group, objects); {
		case len(e.grants) == 0:
			im.note("%s: portal group %d is left out, as it admits nobody", name, group.Tag)
		case first == nil:
			first = &e
		case reflect.DeepEqual(e.disks, first.disks) && reflect.DeepEqual(e.grants, first.grants):
			first.portals, first.rdma = append(first.portals, e.portals...), first.rdma || e.rdma
		default:
			im.note("%s: portal group %d is left out, as its LUNs or access differ from the first group's", name, group.Tag)
		}
	}
	if first != nil {
		im.exports = append(im.exports, *first)
	}
}

func (im *importer) lioGroup(name string, group lioGroup, objects map[string]lioObject) export {
	e := export{name: name}
	for _, portal := range group.Portals {
		addr, err := netip.ParseAddr(strings.Trim(portal.Address, "[] "))
		if err != nil {
			im.note("%s: the portal %q is left out, as it is not an address", name, portal.Address)
			continue
		}
		e.portals, e.rdma = append(e.portals, netip.AddrPortFrom(addr.Unmap(), cmp.Or(portal.Port, 3260))), e.rdma || portal.ISER
	}
	for _, digest := range []string{"HeaderDigest", "DataDigest"} {
		if strings.EqualFold(group.Parameters[digest], "CRC32C") {
			im.note("%s: %s is no longer required; each initiator chooses", name, digest)
		}
	}
	var writable map[int]bool
	e.grants, writable = im.lioAccess(name, group)
	for _, lun := range group.LUNs {
		disk, err := im.lioDisk(objects[lun.Object])
		if err != nil {
			im.note("%s LUN %d: %s is left out: %v", name, lun.Index, lun.Object, err)
			continue
		}
		canWrite, reached := writable[lun.Index]
		disk.LUN, disk.ReadOnly = &lun.Index, disk.ReadOnly || reached && !canWrite
		e.disks = append(e.disks, disk)
	}
	return e
}

func (im *importer) lioDisk(object lioObject) (config.Disk, error) {
	disk := config.Disk{ReadOnly: object.ReadOnly}
	size := cli.Size(object.Size).String()
	switch fold(object.Plugin) {
	case "block":
		disk.Path = im.filePath(object.Path)
	case "fileio":
		if disk.Path = im.filePath(object.Path); object.Size != 0 {
			disk.Size = size // LIO serves this size, even from a shorter file.
		}
		if !object.WriteBack {
			im.note("%s: writes are now cached until an initiator flushes them; the disk tells it so", object.path())
		}
	case "ramdisk":
		if disk.Path = "memory:" + size; object.Null {
			disk.Path = "null:" + size
		}
	case "":
		return disk, errors.New("the file does not define it")
	default:
		return disk, fmt.Errorf("there is no backend like %q", object.Plugin)
	}
	if block := object.Attributes.BlockSize; block != 0 && block != 512 {
		disk.BlockSize = fmt.Sprint(block)
	}
	if disk.Serial = object.Serial; disk.Serial != "" {
		disk.NAA = lioNAA(disk.Serial)
	} else {
		im.note("%s: gets a new identity, as the file gives it none", object.path())
	}
	if object.Attributes.Protection != 0 {
		im.note("%s: its protection information is not carried over", object.path())
	}
	if len(object.ALUA) > 1 {
		im.note("%s: its ALUA groups are not carried over; every path is active", object.path())
	}
	return disk, nil
}

// lioNAA is format 6, LIO's company ID, and the serial number's first 25 hex digits.
func lioNAA(serial string) string {
	digits := strings.Map(func(r rune) rune {
		if strings.ContainsRune(hexDigits, r) {
			return r
		}
		return -1
	}, strings.ToLower(serial))
	return ("6001405" + digits + strings.Repeat("0", 25))[:32]
}

const hexDigits = "0123456789abcdef"
