package apiserver

import (
	"context"
	_ "embed"
	"encoding/json"
	"net/http"
	"reflect"
	"strconv"
	"strings"

	"github.com/goiser/goiser/target/api"
)

const (
	documentPath = "/v1/openapi.json"
	reloadPath   = "/v1/reload"
	// A dry run has its own route, because an older server would ignore a parameter and reload.
	previewPath = "/v1/reload/preview"
)

// document is made from the routes and the Go types by TestTheOpenAPIDocumentIsCurrent.
//
//go:generate go test -run OpenAPIDocumentIsCurrent -update
//go:embed openapi.json
var document string

// route is one operation of the API.
type route struct {
	method, path string
	// name is the method of api.Client that calls it.
	name string
	// query has the parameters that it takes, each with its description.
	query map[string]string
	// input and output are the types of the request's and the answer's body, or none if there is no body.
	input, output reflect.Type
	run           func(r *http.Request, input any) (any, error)
}

// none is the body of a request or an answer that has none.
type none struct{}

func (r route) isChange() bool { return r.method != http.MethodGet && r.path != previewPath }

// isReload reports whether the route acts on the configuration file. Such routes are offered on the control socket
// only and have no timeout. They send errors as plain text, which earlier clients expect.
func (r route) isReload() bool { return r.path == reloadPath || r.path == previewPath }

func (r route) withQuery(parameter, description string) route {
	r.query = map[string]string{parameter: description}
	return r
}

// withBody returns a route whose request has a body.
func withBody[In, Out any](pattern, name string, run func(context.Context, *http.Request, In) (Out, error)) route {
	rt := route{name: name, input: reflect.TypeFor[In](), output: reflect.TypeFor[Out]()}
	rt.method, rt.path, _ = strings.Cut(pattern, " ")
	rt.run = func(r *http.Request, input any) (any, error) {
		if rt.isReload() {
			return run(r.Context(), r, input.(In))
		}
		ctx, cancel := context.WithTimeout(r.Context(), workTimeout)
		defer cancel()
		return run(ctx, r, input.(In))
	}
	return rt
}

func withoutBody[Out any](pattern, name string, run func(context.Context, *http.Request) (Out, error)) route {
	return withBody(pattern, name, func(ctx context.Context, r *http.Request, _ none) (Out, error) { return run(ctx, r) })
}

func list[Out any](pattern, name string, run func(context.Context) ([]Out, error)) route {
	return withoutBody(pattern, name, func(ctx context.Context, _ *http.Request) ([]Out, error) { return neverNull(run(ctx)) })
}

func neverNull[T any](list []T, err error) ([]T, error) {
	if list == nil {
		list = []T{}
	}
	return list, err
}

func create[In, Out any](pattern, name string, run func(context.Context, In) (Out, error)) route {
	return withBody(pattern, name, func(ctx context.Context, _ *http.Request, in In) (Out, error) { return run(ctx, in) })
}

// onObject, update and remove return routes for the object whose name is in the path.
func onObject[Out any](pattern, name string, run func(context.Context, string) (Out, error)) route {
	return withoutBody(pattern, name, func(ctx context.Context, r *http.Request) (Out, error) { return run(ctx, r.PathValue("name")) })
}

func update[In, Out any](pattern, name string, run func(context.Context, string, In) (Out, error)) route {
	return withBody(pattern, name, func(ctx context.Context, r *http.Request, in In) (Out, error) {
		return run(ctx, r.PathValue("name"), in)
	})
}

func remove(pattern, name string, run func(context.Context, string) error) route {
	return onObject(pattern, name, func(ctx context.Context, object string) (none, error) { return none{}, run(ctx, object) })
}

func routes(b Backend) []route {
	const force = "With true, allow another disk behind a LUN that a host is logged in to."
	return []route{
		list("GET /v1/pools", "Pools", b.Pools),

		list("GET /v1/disks", "Disks", b.Disks),
		create("POST /v1/disks", "CreateDisk", b.CreateDisk),
		onObject("GET /v1/disks/{name}", "Disk", b.Disk),
		remove("DELETE /v1/disks/{name}", "DeleteDisk", b.DeleteDisk),
		update("PUT /v1/disks/{name}/size", "ResizeDisk", b.resizeDisk),
		update("PATCH /v1/disks/{name}/limit", "LimitDisk", b.LimitDisk),
		onObject("POST /v1/disks/{name}/reopen", "ReopenDisk", b.ReopenDisk),

		withoutBody("GET /v1/snapshots", "Snapshots", b.snapshots).withQuery("disk", "List only the snapshots of this disk."),
		create("POST /v1/snapshots", "CreateSnapshots", b.createSnapshots),
		onObject("GET /v1/snapshots/{name}", "Snapshot", b.Snapshot),
		remove("DELETE /v1/snapshots/{name}", "DeleteSnapshot", b.DeleteSnapshot),
		onObject("POST /v1/snapshots/{name}/revert", "RevertSnapshot", b.RevertSnapshot),

		list("GET /v1/hosts", "Hosts", b.Hosts),
		create("POST /v1/hosts", "AddHost", b.AddHost),
		onObject("GET /v1/hosts/{name}", "Host", b.Host),
		update("PUT /v1/hosts/{name}", "SetHost", b.setHost),
		remove("DELETE /v1/hosts/{name}", "RemoveHost", b.RemoveHost),
		update("PATCH /v1/hosts/{name}/limit", "LimitHost", b.LimitHost),

		list("GET /v1/exports", "Exports", b.Exports),
		create("POST /v1/exports", "AddExport", b.AddExport),
		withoutBody("DELETE /v1/exports/{disk}/{host}", "RemoveExport", b.removeExport),

		list("GET /v1/sessions", "Sessions", b.sessions),
		withoutBody("DELETE /v1/sessions/{id}", "EndSession", b.endSession),

		withoutBody("GET /v1/status", "Status", b.status),
		withoutBody("POST "+reloadPath, "Reload", b.reload).withQuery("force", force),
		withoutBody("POST "+previewPath, "PreviewReload", b.reload).withQuery("force", force),
		withoutBody("GET "+documentPath, "OpenAPI", openAPI),
	}
}

func (b Backend) resizeDisk(ctx context.Context, name string, in api.NewSize) (api.Disk, error) {
	return b.ResizeDisk(ctx, name, in.Size)
}

func (b Backend) snapshots(ctx context.Context, r *http.Request) ([]api.Snapshot, error) {
	return neverNull(b.Snapshots(ctx, r.URL.Query().Get("disk")))
}

func (b Backend) createSnapshots(ctx context.Context, in api.NewSnapshots) (api.TakenSnapshots, error) {
	return b.CreateSnapshots(ctx, in.Names)
}

func (b Backend) setHost(ctx context.Context, name string, host api.HostSettings) (api.Host, error) {
	if host.Name != "" && host.Name != name {
		return api.Host{}, api.Invalid.Errorf("the path names the host %q and the body %q; a host cannot be renamed, so give one name", name, host.Name)
	}
	host.Name = name
	return b.SetHost(ctx, host)
}

func (b Backend) removeExport(ctx context.Context, r *http.Request) (none, error) {
	return none{}, b.RemoveExport(ctx, r.PathValue("disk"), r.PathValue("host"))
}

func (b Backend) sessions(context.Context) ([]api.Session, error) { return b.Sessions(), nil }

func (b Backend) endSession(ctx context.Context, r *http.Request) (none, error) {
	id, err := strconv.ParseUint(r.PathValue("id"), 10, 64)
	if err != nil {
		return none{}, api.Invalid.Errorf("%q is not a session's ID; give a number from the list of sessions", r.PathValue("id"))
	}
	ended := make(chan bool, 1)
	go func() { ended <- b.EndSession(id) }()
	select {
	case found := <-ended:
		if !found {
			return none{}, api.NotFound.Errorf("there is no session %d; it may have ended already, so list the sessions again", id)
		}
		return none{}, nil
	case <-ctx.Done():
		return none{}, api.Unavailable.Errorf("session %d has been told to end, and has not ended yet; ask again", id)
	}
}

func (b Backend) status(context.Context, *http.Request) (Status, error) { return b.Status(), nil }

func (b Backend) reload(ctx context.Context, r *http.Request) (api.ReloadReport, error) {
	return b.Reload(ctx, api.ReloadOptions{Force: r.URL.Query().Get("force") == "true", DryRun: r.URL.Path == previewPath})
}

func openAPI(context.Context, *http.Request) (json.RawMessage, error) {
	return json.RawMessage(document), nil
}
