package ibv

import (
	"path/filepath"
	"regexp"
)

// The drivers that this package treats specially, by their names in rdma-core.
const (
	driverMLX4 = "mlx4"
	driverMLX5 = "mlx5"
	driverRXE  = "rxe"
	driverSIW  = "siw"
)

// hasSoundExtendedCQ reports whether a driver's extended completion queue is known, from its source,
// to deliver a received message with its length and the key that it invalidated. Two are known not
// to: irdma's omits the key, and before rdma-core 46 hns's loses messages that arrive inline.
func hasSoundExtendedCQ(driver string) bool {
	return driver == driverMLX4 || driver == driverMLX5 || driver == driverRXE
}

// driverName finds the name in the path of a driver's library, such as libirdma-rdmav34.so.
func driverName(library string) string {
	return submatch(`^lib(\w+)[-.]`, filepath.Base(library))
}

// rdmaCoreVersion finds the version in the real path of libibverbs, such as libibverbs.so.1.14.44.0.
func rdmaCoreVersion(library string) string {
	return submatch(`^libibverbs\.so\.\d+\.\d+\.(.+)`, filepath.Base(library))
}

func submatch(pattern, text string) string {
	if match := regexp.MustCompile(pattern).FindStringSubmatch(text); match != nil {
		return match[1]
	}
	return ""
}
