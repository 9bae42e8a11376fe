package api

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"strings"
	"syscall"
	"time"

	"github.com/goiser/goiser/internal/controlsocket"
)

// MaxRequestSize is the most bytes of JSON that a server takes in one request.
const MaxRequestSize = 1 << 20

const (
	// defaultTimeout bounds a call whose context has no deadline. A server that runs answers sooner.
	defaultTimeout = 2 * time.Minute
	connectTimeout = 30 * time.Second
	// idleTimeout is shorter than the server's, so that the client is the one to close a connection.
	idleTimeout        = 15 * time.Second
	maxIdleConnections = 16
	maxRefusalSize     = 1 << 20
)

// Client manages one server. It is safe for concurrent use.
//
// A refusal by the server is an [*Error]. Any other error means that no answer came, so a change may or
// may not have been made; it is safe to ask again. A call whose context has no deadline ends after two minutes.
type Client struct {
	transport *http.Transport
	base      string
	token     string
	// explain says why no answer came, and what to do.
	explain func(error) error
}

// Local returns a client for the server on this machine that holds a state directory. Only the server's
// user and root may use it.
func Local(stateDir string) *Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return controlsocket.Dial(ctx, stateDir) }
	explain := func(err error) error {
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
			return fmt.Errorf("no server is running with the state directory %q; start one, or give its --state-dir or --config", stateDir)
		case errors.Is(err, fs.ErrPermission):
			return fmt.Errorf("the server with the state directory %q is another user's; run this as that user", stateDir)
		}
		return fmt.Errorf("the server did not answer: %w; see its log", err)
	}
	return &Client{transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}, base: "http://iser-target", explain: explain}
}

// Remote returns a client for the server at a URL such as https://storage.example.com:9288. The token may
// be empty if config has a client certificate. A nil config trusts the system's certificate authorities.
// The client uses no proxy and follows no redirect, so the token goes to that address only.
func Remote(serverURL, token string, config *tls.Config) (*Client, error) {
	// The messages do not quote the URL, which may hold a misplaced secret.
	u, err := url.Parse(strings.TrimSpace(serverURL))
	switch {
	case err != nil || u.Scheme != "https" || u.Hostname() == "":
		return nil, errors.New("the server's URL must begin with https://; write one like https://storage.example.com:9288")
	case u.User != nil || u.RawQuery != "" || u.Fragment != "":
		return nil, errors.New("the server's URL has a user, a query or a fragment; leave that out, and give the token apart")
	case strings.ContainsFunc(token, func(r rune) bool { return r < ' ' || r == 0x7f }):
		return nil, errors.New("the token has a line break or another control character; give the token alone")
	}
	explain := func(err error) error {
		remedy := "check the address, and that the server's configuration has an [api] table"
		if errors.As(err, new(*tls.CertificateVerificationError)) {
			remedy = "trust the authority that signed its certificate, and use a name that the certificate has"
		}
		return fmt.Errorf("the server at %s did not answer: %w; %s", u.Host, err, remedy)
	}
	transport := &http.Transport{
		DialContext: (&net.Dialer{Timeout: connectTimeout}).DialContext, TLSClientConfig: config.Clone(), TLSHandshakeTimeout: connectTimeout,
		IdleConnTimeout: idleTimeout, MaxIdleConnsPerHost: maxIdleConnections,
	}
	prefix := strings.TrimSuffix(strings.TrimRight(u.EscapedPath(), "/"), "/v1")
	return &Client{transport: transport, base: "https://" + u.Host + prefix, token: token, explain: explain}, nil
}

// Close closes the connections that the client keeps for later calls. Those close by themselves after
// 15 seconds, and the client stays usable.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// call returns the answer to one request. Each %s in the route stands for one of the names.
func call[Answer any](ctx context.Context, c *Client, method string, body any, route string, names ...string) (Answer, error) {
	var answer, none Answer
	segments := make([]any, len(names))
	for i, name := range names {
		segments[i] = url.PathEscape(name)
		if strings.Trim(name, "./") == "" { // A path cannot hold these as one segment.
			return none, Invalid.Errorf("%q is not a name; give one that starts with a letter or a digit", name)
		}
	}
	if err := c.do(ctx, method, fmt.Sprintf(route, segments...), body, &answer); err != nil {
		return none, err
	}
	return answer, nil
}

// remove is call for a deletion, whose answer is empty.
func (c *Client) remove(ctx context.Context, route string, names ...string) error {
	_, err := call[struct{}](ctx, c, http.MethodDelete, nil, route, names...)
	return err
}

// do is exchange with the default timeout.
func (c *Client) do(ctx context.Context, method, path string, body, answer any) error {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, defaultTimeout)
		defer cancel()
	}
	return c.exchange(ctx, method, path, body, answer)
}

func (c *Client) exchange(ctx context.Context, method, path string, body, answer any) error {
	request, err := c.newRequest(ctx, method, path, body)
	if err != nil {
		return err
	}
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return c.explain(err)
	}
	defer response.Body.Close()
	switch {
	case method == http.MethodDelete && response.StatusCode == http.StatusNoContent:
		return nil
	case method == http.MethodDelete || response.StatusCode != http.StatusOK:
		return c.refusal(response)
	}
	if err := json.NewDecoder(response.Body).Decode(answer); err != nil {
		return c.explain(fmt.Errorf("its answer cannot be read: %w", err))
	}
	return nil
}

func (c *Client) newRequest(ctx context.Context, method, path string, body any) (*http.Request, error) {
	var content []byte
	if body != nil {
		var err error
		if content, err = json.Marshal(body); err != nil {
			return nil, Invalid.Errorf("the request cannot be written as JSON: %v", err)
		}
	}
	if len(content) > MaxRequestSize {
		return nil, TooLarge.Errorf("the request is over %d bytes; ask for less at once", MaxRequestSize)
	}
	request, err := http.NewRequestWithContext(ctx, method, c.base+path, bytes.NewReader(content))
	if err != nil {
		return nil, err
	}
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	// Every request is safe to repeat. This header, which is not sent, lets net/http retry when an idle connection
	// turns out to be closed, as after a restart of the server.
	request.Header["Idempotency-Key"] = nil
	return request, nil
}

// refusal returns the error that a response other than success stands for.
func (c *Client) refusal(response *http.Response) error {
	text, err := io.ReadAll(io.LimitReader(response.Body, maxRefusalSize))
	if err != nil {
		return c.explain(err)
	}
	var refusal Error
	if json.Unmarshal(text, &refusal) == nil && refusal.Code != "" && refusal.Message != "" {
		return &refusal
	}
	switch response.StatusCode {
	case http.StatusConflict: // A reload's refusal is plain text.
		return Invalid.Errorf("%s", bytes.TrimSpace(text))
	case http.StatusNotFound, http.StatusMethodNotAllowed:
		return Unsupported.Errorf("the running server is older than this program, and cannot do that; restart it")
	case http.StatusRequestHeaderFieldsTooLarge:
		return TooLarge.Errorf("a name or the token is too long for a request; check it")
	}
	return c.explain(fmt.Errorf("something else answered with HTTP status %d", response.StatusCode))
}
