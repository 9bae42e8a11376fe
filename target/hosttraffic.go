package target

import (
	"cmp"
	"slices"
)

// A command is counted once, in the meter of its session and its disk. Totals for sessions and hosts are added
// up from those meters when somebody asks, so they cost an I/O nothing. Every function in this file except
// hostTable.status needs the server's lock.

// total returns all that the session has done.
func (s *session) total() *tallies {
	done := new(tallies)
	if s.removedDiskTraffic != nil {
		*done = *s.removedDiskTraffic
	}
	s.metersMu.Lock()
	defer s.metersMu.Unlock()
	for _, m := range s.meters {
		done.add(m)
	}
	return done
}

// forgetTraffic drops the counters of an added disk that has been removed, so that disks which come
// and go leave nothing behind. The totals of sessions and hosts stay as they are.
func (s *Server) forgetTraffic(name string) {
	exports, disk := s.catalog.Load().exports, diskKey{number: noNumber, added: name}
	if exports == nil {
		return
	}
	for _, transport := range []Transport{TCP, ISER, ISERTCP} {
		delete(s.pastTraffic, meterKey{exports.Name, disk, transport})
	}
	for _, c := range s.sessions {
		c.session.forget(disk)
	}
}

func (s *session) forget(disk diskKey) {
	s.metersMu.Lock()
	defer s.metersMu.Unlock()
	key := meterKey{s.targetName, disk, s.transport}
	if m := s.meters[key]; m != nil {
		s.removedDiskTraffic = cmp.Or(s.removedDiskTraffic, new(tallies))
		s.removedDiskTraffic.add(m)
		delete(s.meters, key)
	}
}

// hostName returns the name under which a session is counted, and whether that is a configured one.
func (s *Server) hostName(of *session) (name string, configured bool) {
	if h := s.hostOf(of.key.initiator); h != nil {
		return h.Name, true
	}
	_, configured = s.catalog.Load().named[of.key.initiator]
	if !configured && s.hosts[of.key.initiator] != nil { // An unknown initiator must not be counted as the host of that name.
		return "initiator " + of.key.initiator, false
	}
	return of.key.initiator, configured
}

// credit adds to a host's counters what a session has done since it was last credited. Adding only the
// difference keeps the counters from falling when an initiator name moves to another host.
func (s *Server) credit(host string, from *session, done *tallies) {
	if s.hostTraffic[host] == nil {
		s.hostTraffic[host] = new(tallies)
	}
	earlier := cmp.Or(from.credited, new(tallies))
	for kind := range commandKinds {
		s.hostTraffic[host][kind].addDifference(done[kind], earlier[kind])
	}
	from.credited = done
}

// creditEnded credits a session that has ended. It makes no entry for a name that the peer alone has
// chosen, since there is no bound on those.
func (s *Server) creditEnded(ended *session) {
	if name, configured := s.hostName(ended); configured || s.hostTraffic[name] != nil {
		s.credit(name, ended, ended.total())
	}
}

// hostTable is the hosts of a Status while it is being made, by name.
type hostTable map[string]*hostRow

type hostRow struct {
	HostStatus
	done tallies
}

func (s *Server) configuredHosts() hostTable {
	hosts := hostTable{}
	for name, limit := range s.catalog.Load().named {
		if s.hostOf(name) == nil {
			hosts[name] = &hostRow{HostStatus: HostStatus{Name: name, Configured: true, Limit: limit}}
		}
	}
	for name, h := range s.hosts {
		hosts[name] = &hostRow{HostStatus: HostStatus{Name: name, Configured: true, Limit: h.Limit}}
	}
	return hosts
}

func (s *Server) countSession(hosts hostTable, live *session, done *tallies) {
	name, _ := s.hostName(live)
	if hosts[name] == nil {
		hosts[name] = &hostRow{HostStatus: HostStatus{Name: name}}
	}
	hosts[name].Sessions++
	hosts[name].InFlight += int(live.publishedInFlight.Load())
	s.credit(name, live, done)
}

// readHostTraffic gives the hosts their counters, and drops those of any others.
func (s *Server) readHostTraffic(hosts hostTable) {
	for name, done := range s.hostTraffic {
		if row := hosts[name]; row != nil {
			row.done = *done
		} else {
			delete(s.hostTraffic, name)
		}
	}
}

func (hosts hostTable) status() []HostStatus {
	all := make([]HostStatus, 0, len(hosts))
	for _, row := range hosts {
		row.Counters, row.Traffic = row.done.counters(), []HostTraffic{}
		if row.done != (tallies{}) {
			for op, t := range row.done {
				row.Traffic = append(row.Traffic, HostTraffic{
					Operation: commandKind(op).String(), Commands: t.commands, Bytes: t.bytes, Errors: t.errors, Throttled: t.throttled, Latency: t.latency(),
				})
			}
		}
		all = append(all, row.HostStatus)
	}
	slices.SortFunc(all, func(a, b HostStatus) int { return cmp.Compare(a.Name, b.Name) })
	return all
}
