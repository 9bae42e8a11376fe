package attach

import (
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

// Field report: fencing breaks after a reboot.
func TestReservationOutlivesTheServer(t *testing.T) {
	m, rival := loopMachine(t), newMachine(t, "loop")
	s := serve(t, 8*mib)
	device := m.attach(s.url)
	m.run("reservation", "register", "--key", "a1", device)
	m.run("reservation", "reserve", "--key", "a1", "--type", "write-exclusive", device)
	m.kill()
	m.refuses("attach it again", "reservation", "status", device)
	roundTrip(t, m.attach(s.url), s.image, 4096, 0)

	// The initiator's name is the same, so only the ISID tells the two apart.
	if err := writeAt(rival.attach("--name", unique("rival"), s.url), make([]byte, 4096), 0); err == nil {
		t.Error("a second attachment shares the reservation")
	}
}

func TestReservationCoversEveryPath(t *testing.T) {
	m := loopMachine(t)
	s := serve(t, 8*mib)
	first := rig.NewProxy(t, s.address)
	device := m.attach(urlOf("iscsi", first.Address), s.url)
	m.run("reservation", "register", "--key", "a1", device)
	m.refuses("registrants-only", "reservation", "reserve", "--key", "a1", "--type", "write-exclusive", device)
	m.run("reservation", "reserve", "--key", "a1", device)
	status := m.run("reservation", "status", device)
	for _, path := range m.only().Paths {
		if !strings.Contains(status, path.ISID) {
			t.Errorf("%+v is not in\n%s", path, status)
		}
	}
	first.BlackHole()
	roundTrip(t, device, s.image, 4096, 0)
}
