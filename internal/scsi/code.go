package scsi

import "fmt"

// Code is an additional sense code with its qualifier: ASC<<8 | ASCQ.
type Code uint16

// The additional sense codes that a disk reports.
const (
	CodeNone                              Code = 0x0000
	CodeOperationInProgress               Code = 0x0016
	CodeNotReady                          Code = 0x0400
	CodeBecomingReady                     Code = 0x0401
	CodeStartRequired                     Code = 0x0402
	CodeInterventionRequired              Code = 0x0403
	CodePortInTransition                  Code = 0x040a
	CodePortInStandby                     Code = 0x040b
	CodePortUnavailable                   Code = 0x040c
	CodeCommunicationFailure              Code = 0x0800
	CodeUnreachableCopyTarget             Code = 0x0804
	CodeWarning                           Code = 0x0b00
	CodeWriteError                        Code = 0x0c00
	CodeUnexpectedUnsolicitedData         Code = 0x0c0c
	CodeNotEnoughUnsolicitedData          Code = 0x0c0d
	CodeThirdPartyDeviceFailure           Code = 0x0d01
	CodeCopyTargetNotReachable            Code = 0x0d02
	CodeIncorrectCopyTargetType           Code = 0x0d03
	CodeInvalidFieldInCommandIU           Code = 0x0e03
	CodeUnrecoveredReadError              Code = 0x1100
	CodeParameterListLength               Code = 0x1a00
	CodeMiscompare                        Code = 0x1d00
	CodeInvalidOpcode                     Code = 0x2000
	CodeLBAOutOfRange                     Code = 0x2100
	CodeInvalidFieldInCDB                 Code = 0x2400
	CodeLUNNotSupported                   Code = 0x2500
	CodeInvalidFieldInParameters          Code = 0x2600
	CodeInvalidRelease                    Code = 0x2604
	CodeTooManyTargetDescriptors          Code = 0x2606
	CodeUnsupportedTargetDescriptor       Code = 0x2607
	CodeTooManySegmentDescriptors         Code = 0x2608
	CodeUnsupportedSegmentDescriptor      Code = 0x2609
	CodeInexactSegment                    Code = 0x260a
	CodeInlineDataExceeded                Code = 0x260b
	CodeWriteProtected                    Code = 0x2700
	CodeSoftwareWriteProtected            Code = 0x2702
	CodeSpaceAllocationFailed             Code = 0x2707
	CodeMediumMayHaveChanged              Code = 0x2800
	CodePowerOnOrReset                    Code = 0x2900
	CodePowerOn                           Code = 0x2901
	CodeBusReset                          Code = 0x2902
	CodeDeviceReset                       Code = 0x2903
	CodeNexusLoss                         Code = 0x2907
	CodeModeParametersChanged             Code = 0x2a01
	CodeReservationsPreempted             Code = 0x2a03
	CodeReservationsReleased              Code = 0x2a04
	CodeRegistrationsPreempted            Code = 0x2a05
	CodeAccessStateChanged                Code = 0x2a06
	CodeCapacityChanged                   Code = 0x2a09
	CodeCommandsCleared                   Code = 0x2f00
	CodeSavingNotSupported                Code = 0x3900
	CodeMediumNotPresent                  Code = 0x3a00
	CodeSelfTestFailed                    Code = 0x3e03
	CodeInquiryDataChanged                Code = 0x3f03
	CodeReportedLUNsChanged               Code = 0x3f0e
	CodeInternalTargetFailure             Code = 0x4400
	CodeProtocolCRCError                  Code = 0x4705
	CodeInvalidMessage                    Code = 0x4900
	CodeDataPhaseError                    Code = 0x4b00
	CodeOverlappedCommands                Code = 0x4e00
	CodeInsufficientResources             Code = 0x5503
	CodeInsufficientRegistrationResources Code = 0x5504
	CodeFailurePredicted                  Code = 0x5d00
	CodeSetPortGroupsFailed               Code = 0x670a
)

var codeNames = map[Code]string{
	CodeNone:                              "no additional sense information",
	CodeOperationInProgress:               "operation in progress",
	CodeNotReady:                          "logical unit not ready, cause not reportable",
	CodeBecomingReady:                     "logical unit is in process of becoming ready",
	CodeStartRequired:                     "logical unit not ready, initializing command required",
	CodeInterventionRequired:              "logical unit not ready, manual intervention required",
	CodePortInTransition:                  "logical unit not accessible, asymmetric access state transition",
	CodePortInStandby:                     "logical unit not accessible, target port in standby state",
	CodePortUnavailable:                   "logical unit not accessible, target port in unavailable state",
	CodeCommunicationFailure:              "logical unit communication failure",
	CodeUnreachableCopyTarget:             "unreachable copy target",
	CodeWarning:                           "warning",
	CodeWriteError:                        "write error",
	CodeUnexpectedUnsolicitedData:         "write error, unexpected unsolicited data",
	CodeNotEnoughUnsolicitedData:          "write error, not enough unsolicited data",
	CodeThirdPartyDeviceFailure:           "third party device failure",
	CodeCopyTargetNotReachable:            "copy target device not reachable",
	CodeIncorrectCopyTargetType:           "incorrect copy target device type",
	CodeInvalidFieldInCommandIU:           "invalid field in command information unit",
	CodeUnrecoveredReadError:              "unrecovered read error",
	CodeParameterListLength:               "parameter list length error",
	CodeMiscompare:                        "miscompare during verify operation",
	CodeInvalidOpcode:                     "invalid command operation code",
	CodeLBAOutOfRange:                     "logical block address out of range",
	CodeInvalidFieldInCDB:                 "invalid field in CDB",
	CodeLUNNotSupported:                   "logical unit not supported",
	CodeInvalidFieldInParameters:          "invalid field in parameter list",
	CodeInvalidRelease:                    "invalid release of persistent reservation",
	CodeTooManyTargetDescriptors:          "too many target descriptors",
	CodeUnsupportedTargetDescriptor:       "unsupported target descriptor type code",
	CodeTooManySegmentDescriptors:         "too many segment descriptors",
	CodeUnsupportedSegmentDescriptor:      "unsupported segment descriptor type code",
	CodeInexactSegment:                    "unexpected inexact segment",
	CodeInlineDataExceeded:                "inline data length exceeded",
	CodeWriteProtected:                    "write protected",
	CodeSoftwareWriteProtected:            "logical unit software write protected",
	CodeSpaceAllocationFailed:             "space allocation failed write protect",
	CodeMediumMayHaveChanged:              "not ready to ready change, medium may have changed",
	CodePowerOnOrReset:                    "power on, reset, or bus device reset occurred",
	CodePowerOn:                           "power on occurred",
	CodeBusReset:                          "SCSI bus reset occurred",
	CodeDeviceReset:                       "bus device reset function occurred",
	CodeNexusLoss:                         "I_T nexus loss occurred",
	CodeModeParametersChanged:             "mode parameters changed",
	CodeReservationsPreempted:             "reservations preempted",
	CodeReservationsReleased:              "reservations released",
	CodeRegistrationsPreempted:            "registrations preempted",
	CodeAccessStateChanged:                "asymmetric access state changed",
	CodeCapacityChanged:                   "capacity data has changed",
	CodeCommandsCleared:                   "commands cleared by another initiator",
	CodeSavingNotSupported:                "saving parameters not supported",
	CodeMediumNotPresent:                  "medium not present",
	CodeSelfTestFailed:                    "logical unit failed self-test",
	CodeInquiryDataChanged:                "inquiry data has changed",
	CodeReportedLUNsChanged:               "reported LUNs data has changed",
	CodeInternalTargetFailure:             "internal target failure",
	CodeProtocolCRCError:                  "protocol service CRC error",
	CodeInvalidMessage:                    "invalid message error",
	CodeDataPhaseError:                    "data phase error",
	CodeOverlappedCommands:                "overlapped commands attempted",
	CodeInsufficientResources:             "insufficient resources",
	CodeInsufficientRegistrationResources: "insufficient registration resources",
	CodeFailurePredicted:                  "failure prediction threshold exceeded",
	CodeSetPortGroupsFailed:               "set target port groups command failed",
}

// String returns the code's usual name, if it is known here, and its number.
func (c Code) String() string {
	name, ok := codeNames[c]
	if !ok {
		name = "additional sense code"
	}
	return fmt.Sprintf("%s (%02X/%02X)", name, byte(c>>8), byte(c))
}
