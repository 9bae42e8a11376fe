package migrate

import (
	"cmp"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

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
	Plugin    string `json:"plugin"`
	Name      string `json:"name"`
	Path      string `json:"dev"`
	Size      int64  `json:"size"`
	Serial    string `json:"wwn"`
	ReadOnly  bool   `json:"readonly"`
	Null      bool   `json:"nullio"`
	WriteBack bool   `json:"write_back"`
	ALUA      []struct {
		State int `json:"alua_access_state"`
	} `json:"alua_tpgs"`
	Attributes struct {
		BlockSize       int  `json:"block_size"`
		Protection      int  `json:"pi_prot_type"`
		Reservations    *int `json:"emulate_pr"`
		CompareAndWrite *int `json:"emulate_caw"`
		ExtendedCopy    *int `json:"emulate_3pc"`
		AlwaysPersist   int  `json:"force_pr_aptpl"`
		UnmapZeroes     int  `json:"unmap_zeroes_data"`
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

// lioTarget imports the first portal group that serves anything. It adds the portals of later groups that have the
// same LUNs and access.
func (im *importer) lioTarget(name string, groups []lioGroup, objects map[string]lioObject) {
	var first *export
	for _, group := range slices.SortedStableFunc(slices.Values(groups), func(a, b lioGroup) int { return cmp.Compare(a.Tag, b.Tag) }) {
		if group.Enabled != nil && !*group.Enabled || len(group.LUNs) == 0 || len(group.Portals) == 0 {
			im.note("%s: portal group %d is left out, as it is disabled, or has no LUN or no portal", name, group.Tag)
			continue
		}
		e := im.lioGroup(name, group, objects)
		switch {
		case len(e.grants) == 0:
			im.note("%s: portal group %d is left out, as it admits nobody", name, group.Tag)
		case first == nil:
			first = &e
			im.noteTag(name, group.Tag)
		case reflect.DeepEqual(e.disks, first.disks) && reflect.DeepEqual(e.grants, first.grants):
			first.portals, first.rdma = append(first.portals, e.portals...), first.rdma || e.rdma
			im.noteTag(name, group.Tag)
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
	if alias := group.Parameters["TargetAlias"]; alias != "" && alias != "LIO Target" {
		im.note("%s: its alias %q is not carried over", name, alias)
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
