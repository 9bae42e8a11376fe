package daemon

import "github.com/goiser/goiser/target/api"

// Sessions returns the server's sessions as the API shows them.
func (d *Daemon) Sessions() []api.Session {
	sessions := []api.Session{}
	for _, s := range d.server.Sessions() {
		sessions = append(sessions, api.Session{
			ID: s.ID, Host: s.Host, Initiator: s.Initiator, ISID: s.ISID, Target: s.Target, Transport: string(s.Transport),
			Remote: s.Remote, Local: s.Local, Since: s.Since, Depth: s.Depth, InFlight: s.InFlight, Counters: api.Counters(s.Counters),
		})
	}
	return sessions
}
