package daemon

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/manager"
	"github.com/goiser/goiser/target/api"
)

// Run starts a server, prints its URLs to out, and serves until ctx ends. It then gives the initiators
// stopTimeout to log out. It takes over SIGHUP and SIGPIPE for the whole process.
func Run(ctx context.Context, out io.Writer, load manager.Loader, stopTimeout time.Duration, log *zap.Logger) error {
	signal.Ignore(syscall.SIGPIPE) // Keep serving if the reader of the log goes away.
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)

	server, err := Start(ctx, load, log)
	if err != nil {
		return err
	}
	if urls := server.URLs(); len(urls) > 0 {
		fmt.Fprintln(out, strings.Join(urls, "\n"))
	}
	notify(systemd.SdNotifyReady, log)
	for {
		select {
		case <-hangups:
			go func() { _, _ = server.Reload(ctx, api.ReloadOptions{}) }() // It logs the outcome.
		case <-ctx.Done():
			log.Info("stopping")
			notify(systemd.SdNotifyStopping, log)
			stopCtx, cancel := context.WithTimeout(context.Background(), stopTimeout)
			defer cancel()
			return server.Stop(stopCtx)
		}
	}
}

func notify(state string, log *zap.Logger) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		log.Warn("cannot notify systemd", zap.Error(err))
	}
}
