package scsi

// Opcode is the first byte of a CDB.
type Opcode byte

// The operation codes of a disk.
const (
	OpTestUnitReady        Opcode = 0x00
	OpRequestSense         Opcode = 0x03
	OpRead6                Opcode = 0x08
	OpWrite6               Opcode = 0x0a
	OpInquiry              Opcode = 0x12
	OpModeSelect6          Opcode = 0x15
	OpReserve6             Opcode = 0x16
	OpRelease6             Opcode = 0x17
	OpModeSense6           Opcode = 0x1a
	OpStartStopUnit        Opcode = 0x1b
	OpSendDiagnostic       Opcode = 0x1d
	OpPreventAllow         Opcode = 0x1e
	OpReadCapacity10       Opcode = 0x25
	OpRead10               Opcode = 0x28
	OpWrite10              Opcode = 0x2a
	OpWriteAndVerify10     Opcode = 0x2e
	OpVerify10             Opcode = 0x2f
	OpPrefetch10           Opcode = 0x34
	OpSynchronizeCache10   Opcode = 0x35
	OpReadDefectData10     Opcode = 0x37
	OpWriteSame10          Opcode = 0x41
	OpUnmap                Opcode = 0x42
	OpLogSense             Opcode = 0x4d
	OpModeSelect10         Opcode = 0x55
	OpReserve10            Opcode = 0x56
	OpRelease10            Opcode = 0x57
	OpModeSense10          Opcode = 0x5a
	OpPersistentReserveIn  Opcode = 0x5e
	OpPersistentReserveOut Opcode = 0x5f
	OpExtendedCopy         Opcode = 0x83
	OpReceiveCopyResults   Opcode = 0x84
	OpRead16               Opcode = 0x88
	OpCompareAndWrite      Opcode = 0x89
	OpWrite16              Opcode = 0x8a
	OpORWrite16            Opcode = 0x8b
	OpWriteAndVerify16     Opcode = 0x8e
	OpVerify16             Opcode = 0x8f
	OpPrefetch16           Opcode = 0x90
	OpSynchronizeCache16   Opcode = 0x91
	OpWriteSame16          Opcode = 0x93
	OpServiceActionIn16    Opcode = 0x9e
	OpReportLUNs           Opcode = 0xa0
	OpMaintenanceIn        Opcode = 0xa3
	OpMaintenanceOut       Opcode = 0xa4
	OpRead12               Opcode = 0xa8
	OpWrite12              Opcode = 0xaa
	OpWriteAndVerify12     Opcode = 0xae
	OpVerify12             Opcode = 0xaf
	OpReadDefectData12     Opcode = 0xb7
)

// The operation codes that hosts may send, and our target does not implement.
const (
	OpFormatUnit               Opcode = 0x04
	OpReceiveDiagnosticResults Opcode = 0x1c
	OpWriteBuffer              Opcode = 0x3b
	OpReadBuffer               Opcode = 0x3c
	OpSanitize                 Opcode = 0x48
	OpLogSelect                Opcode = 0x4c
	OpATAPassThrough16         Opcode = 0x85
	OpWriteAtomic16            Opcode = 0x9c
	OpATAPassThrough12         Opcode = 0xa1
	OpSecurityProtocolIn       Opcode = 0xa2
)

// CDBLength returns the length of the CDBs of o's group, or 0 for the groups
// that are reserved, variable in length or vendor specific.
func (o Opcode) CDBLength() int {
	return int([8]uint8{6, 10, 10, 0, 16, 12, 0, 0}[o>>5])
}

// ServiceAction picks among the commands that share an operation code.
type ServiceAction byte

// Service actions of SERVICE ACTION IN(16).
const (
	ActionReadCapacity16 ServiceAction = 0x10
	ActionGetLBAStatus   ServiceAction = 0x12
)

// Service actions of MAINTENANCE IN and MAINTENANCE OUT.
const (
	ActionReportTargetPortGroups ServiceAction = 0x0a
	ActionSetTargetPortGroups    ServiceAction = 0x0a
	ActionReportOpcodes          ServiceAction = 0x0c
	ActionReportTaskManagement   ServiceAction = 0x0d
)

// Service actions of PERSISTENT RESERVE IN.
const (
	ActionReadKeys ServiceAction = iota
	ActionReadReservation
	ActionReportCapabilities
	ActionReadFullStatus
)

// Service actions of PERSISTENT RESERVE OUT.
const (
	ActionRegister ServiceAction = iota
	ActionReserve
	ActionRelease
	ActionClear
	ActionPreempt
	ActionPreemptAndAbort
	ActionRegisterAndIgnore
	ActionRegisterAndMove
)

// Service actions of EXTENDED COPY and RECEIVE COPY RESULTS.
const (
	ActionExtendedCopyLID1 ServiceAction = 0x00
	ActionCopyStatus       ServiceAction = 0x00
	ActionCopyParameters   ServiceAction = 0x03
)

// VPDPage names a page of vital product data.
type VPDPage byte

// The VPD pages of a disk.
const (
	VPDSupportedPages       VPDPage = 0x00
	VPDSerialNumber         VPDPage = 0x80
	VPDDeviceIdentification VPDPage = 0x83
	VPDExtendedInquiry      VPDPage = 0x86
	VPDThirdPartyCopy       VPDPage = 0x8f
	VPDBlockLimits          VPDPage = 0xb0
	VPDBlockCharacteristics VPDPage = 0xb1
	VPDProvisioning         VPDPage = 0xb2
)

// ModePage names a page of mode parameters.
type ModePage byte

// The mode pages of a disk.
const (
	ModeErrorRecovery           ModePage = 0x01
	ModeCaching                 ModePage = 0x08
	ModeControl                 ModePage = 0x0a
	ModeInformationalExceptions ModePage = 0x1c
	ModeAllPages                ModePage = 0x3f
)

// LogPage names a page of log parameters.
type LogPage byte

// The log pages of a disk.
const (
	LogSupportedPages          LogPage = 0x00
	LogWriteErrors             LogPage = 0x02
	LogReadErrors              LogPage = 0x03
	LogNonMediumErrors         LogPage = 0x06
	LogSelfTestResults         LogPage = 0x10
	LogGeneralStatistics       LogPage = 0x19
	LogInformationalExceptions LogPage = 0x2f
)
