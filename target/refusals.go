package target

import (
	"cmp"
	"fmt"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/lun"
)

// maxRefusalKinds is how many kinds of refusal a session logs as warnings, and how many as information.
// The two are counted apart, so that a host's probing cannot hide its failed I/O.
const maxRefusalKinds = 32

// refusalLog logs the first refused command of each kind in a session. A repeat costs one look-up.
type refusalLog struct {
	connection       *connection
	failed, declined map[lun.Refusal]bool
}

func (r *refusalLog) note(c *lun.Command, kind lun.Refusal) {
	level, message, logged := zap.InfoLevel, "command declined", &r.declined
	if kind.FailsIO {
		level, message, logged = zap.WarnLevel, "command refused", &r.failed
	}
	if (*logged)[kind] || len(*logged) == maxRefusalKinds {
		return
	}
	// A line that the server's limit on log lines drops is tried again with the next refusal of its kind.
	line := r.connection.server.peerLog.Check(level, message)
	if line == nil {
		return
	}
	if *logged == nil {
		*logged = map[lun.Refusal]bool{}
	}
	(*logged)[kind] = true

	address := zap.String("lun", fmt.Sprintf("%#016x", c.LUN))
	if number, ok := scsi.DecodeLUN(c.LUN); ok {
		address = zap.Uint16("lun", number)
	}
	opcode := c.CDB.Opcode()
	fields := append(r.connection.logFields(), address,
		zap.String("command", opcode.Name()), zap.String("cause", c.Cause()), zap.String("answer", c.Answer()),
		zap.String("cdb", fmt.Sprintf("% x", c.CDB[:cmp.Or(opcode.CDBLength(), len(c.CDB))])))
	if len(*logged) == maxRefusalKinds {
		fields = append(fields, zap.String("note", "this session logs no further kinds at this level"))
	}
	line.Write(fields...)
}
