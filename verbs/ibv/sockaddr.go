//go:build rdma && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

func toSockaddr(addr netip.AddrPort) (*C.struct_sockaddr, error) {
	ip := addr.Addr().Unmap()
	if !ip.IsValid() {
		return nil, errors.New("it is not an IP address")
	}
	// Both families use the larger structure's memory, whose port is in the same place.
	raw := &unix.RawSockaddrInet6{Family: unix.AF_INET6}
	binary.BigEndian.PutUint16(portBytes(raw), addr.Port())
	if ip.Is4() {
		raw.Family = unix.AF_INET
		(*unix.RawSockaddrInet4)(unsafe.Pointer(raw)).Addr = ip.As4()
	} else {
		raw.Addr = ip.As16()
	}
	if zone := ip.Zone(); zone != "" {
		index, err := strconv.Atoi(zone)
		if err != nil {
			link, err := net.InterfaceByName(zone)
			if err != nil {
				return nil, err
			}
			index = link.Index
		}
		raw.Scope_id = uint32(index)
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(raw)), nil
}

// fromSockaddr reads one of a connection identifier's addresses.
func fromSockaddr(addr *C.struct_sockaddr) netip.AddrPort {
	raw := (*unix.RawSockaddrInet6)(unsafe.Pointer(addr))
	ip := netip.AddrFrom16(raw.Addr).Unmap()
	if raw.Family == unix.AF_INET {
		ip = netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(addr)).Addr)
	} else if ip.IsLinkLocalUnicast() && raw.Scope_id != 0 {
		ip = ip.WithZone(strconv.Itoa(int(raw.Scope_id)))
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(portBytes(raw)))
}

func portBytes(raw *unix.RawSockaddrInet6) []byte {
	return (*[2]byte)(unsafe.Pointer(&raw.Port))[:]
}
