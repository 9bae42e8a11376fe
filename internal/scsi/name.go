package scsi

import "fmt"

// Name returns the name that the standards give an operation code, or its number if that is not known here.
func (o Opcode) Name() string {
	if name, ok := opcodeNames[o]; ok {
		return name
	}
	return fmt.Sprintf("operation code %02Xh", byte(o))
}

var opcodeNames = map[Opcode]string{
	OpTestUnitReady:            "TEST UNIT READY",
	OpRequestSense:             "REQUEST SENSE",
	OpRead6:                    "READ(6)",
	OpWrite6:                   "WRITE(6)",
	OpInquiry:                  "INQUIRY",
	OpModeSelect6:              "MODE SELECT(6)",
	OpReserve6:                 "RESERVE(6)",
	OpRelease6:                 "RELEASE(6)",
	OpModeSense6:               "MODE SENSE(6)",
	OpStartStopUnit:            "START STOP UNIT",
	OpSendDiagnostic:           "SEND DIAGNOSTIC",
	OpPreventAllow:             "PREVENT ALLOW MEDIUM REMOVAL",
	OpReadCapacity10:           "READ CAPACITY(10)",
	OpRead10:                   "READ(10)",
	OpWrite10:                  "WRITE(10)",
	OpWriteAndVerify10:         "WRITE AND VERIFY(10)",
	OpVerify10:                 "VERIFY(10)",
	OpPrefetch10:               "PRE-FETCH(10)",
	OpSynchronizeCache10:       "SYNCHRONIZE CACHE(10)",
	OpReadDefectData10:         "READ DEFECT DATA(10)",
	OpWriteSame10:              "WRITE SAME(10)",
	OpUnmap:                    "UNMAP",
	OpLogSense:                 "LOG SENSE",
	OpModeSelect10:             "MODE SELECT(10)",
	OpReserve10:                "RESERVE(10)",
	OpRelease10:                "RELEASE(10)",
	OpModeSense10:              "MODE SENSE(10)",
	OpPersistentReserveIn:      "PERSISTENT RESERVE IN",
	OpPersistentReserveOut:     "PERSISTENT RESERVE OUT",
	OpExtendedCopy:             "EXTENDED COPY",
	OpReceiveCopyResults:       "RECEIVE COPY RESULTS",
	OpRead16:                   "READ(16)",
	OpCompareAndWrite:          "COMPARE AND WRITE",
	OpWrite16:                  "WRITE(16)",
	OpORWrite16:                "ORWRITE(16)",
	OpWriteAndVerify16:         "WRITE AND VERIFY(16)",
	OpVerify16:                 "VERIFY(16)",
	OpPrefetch16:               "PRE-FETCH(16)",
	OpSynchronizeCache16:       "SYNCHRONIZE CACHE(16)",
	OpWriteSame16:              "WRITE SAME(16)",
	OpServiceActionIn16:        "SERVICE ACTION IN(16)",
	OpReportLUNs:               "REPORT LUNS",
	OpMaintenanceIn:            "MAINTENANCE IN",
	OpMaintenanceOut:           "MAINTENANCE OUT",
	OpRead12:                   "READ(12)",
	OpWrite12:                  "WRITE(12)",
	OpWriteAndVerify12:         "WRITE AND VERIFY(12)",
	OpVerify12:                 "VERIFY(12)",
	OpReadDefectData12:         "READ DEFECT DATA(12)",
	OpFormatUnit:               "FORMAT UNIT",
	OpReceiveDiagnosticResults: "RECEIVE DIAGNOSTIC RESULTS",
	OpWriteBuffer:              "WRITE BUFFER",
	OpReadBuffer:               "READ BUFFER",
	OpSanitize:                 "SANITIZE",
	OpLogSelect:                "LOG SELECT",
	OpATAPassThrough16:         "ATA PASS-THROUGH(16)",
	OpWriteAtomic16:            "WRITE ATOMIC(16)",
	OpATAPassThrough12:         "ATA PASS-THROUGH(12)",
	OpSecurityProtocolIn:       "SECURITY PROTOCOL IN",
}
