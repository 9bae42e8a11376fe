package test

import (
	"context"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"google.golang.org/grpc"
)

// TestSanity runs csi-sanity for both kinds of volume. Ginkgo runs one suite in a process.
func TestSanity(t *testing.T) {
	c := newCluster(t)
	n := startNode(t, "sane", "loop")
	for _, kind := range []string{"mount", "block"} {
		config := sanity.NewTestConfig()
		config.Address, config.ControllerAddress = "unix://"+n.socket, "unix://"+c.socket
		config.TargetPath, config.StagingPath = n.dir+"/target", n.dir+"/staging"
		config.TestVolumeAccessType, config.TestVolumeParameters = kind, parameters()
		config.TestVolumeSize, config.TestVolumeExpandSize = 320*mib, 400*mib
		config.IdempotentCount = 2
		config.DialOptions = append(config.DialOptions, grpc.WithChainUnaryInterceptor(askForXFS))
		ginkgo.Describe(kind, func() { t.Cleanup(sanity.GinkgoTest(&config).Finalize) })
	}
	gomega.RegisterFailHandler(ginkgo.Fail)
	suite, reporter := ginkgo.GinkgoConfiguration()
	suite.RandomSeed, reporter.NoColor = 1, true
	ginkgo.RunSpecs(t, "csi-sanity", suite, reporter)
	n.checkEmpty()
	c.target.checkEmpty()
}

// askForXFS names a filesystem, which csi-sanity leaves open. Growing ext4 in use takes
// CAP_SYS_RESOURCE, which a container may lack, so the guest's tests do that.
func askForXFS(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if r, ok := request.(interface{ GetVolumeCapability() *csi.VolumeCapability }); ok && r.GetVolumeCapability().GetMount() != nil {
		r.GetVolumeCapability().GetMount().FsType = "xfs"
	}
	return invoke(ctx, method, request, reply, conn, options...)
}
