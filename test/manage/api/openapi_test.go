package api_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/test/internal/rig"
)

type content struct {
	Content map[string]struct{ Schema *jsonschema.Schema }
}

type document struct {
	Paths map[string]map[string]struct {
		RequestBody content
		Responses   map[string]content
	}
	Components struct{ Schemas map[string]*jsonschema.Schema }
}

func (d document) validate(body content, text string) error {
	root := body.Content["application/json"].Schema.CloneSchemas()
	root.Defs = d.Components.Schemas
	resolved, err := root.Resolve(nil)
	if err != nil {
		return err
	}
	var value any
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		return err
	}
	return resolved.Validate(value)
}

func (s *site) send(method, path, body string) (status int, answer string) {
	request, err := http.NewRequestWithContext(s.t.Context(), method, "https://"+s.address+path, strings.NewReader(body))
	rig.Check(s.t, err)
	request.Header.Set("Authorization", "Bearer "+adminToken)
	response, err := (&http.Transport{TLSClientConfig: s.tlsConfig(), DisableKeepAlives: true}).RoundTrip(request)
	rig.Check(s.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	rig.Check(s.t, err)
	return response.StatusCode, string(text)
}

func TestRequestsAndAnswersFitTheServedDocument(t *testing.T) {
	t.Parallel()
	s := newSite(t).start()
	disk, err := initiator.Dial(t.Context(), s.URL("iscsi"), initiator.Options{InitiatorName: rig.InitiatorName})
	rig.Check(t, err)
	defer disk.Close()
	var d document
	_, text := s.send("GET", "/v1/openapi.json", "")
	rig.Check(t, json.Unmarshal([]byte(strings.ReplaceAll(text, "#/components/schemas/", "#/$defs/")), &d))

	// Each part in braces is a name in the path.
	for _, step := range []struct {
		request, body string
		status        int
	}{
		{"POST /v1/disks", `{"name": "d", "size": 1048576, "limit": {"iops": 1, "bandwidth": 0}}`, 200},
		{"POST /v1/disks", `{"name": "../d", "size": 1048576}`, 400},
		{"POST /v1/disks", `{"name": "d", "size": 512}`, 409},
		{"PUT /v1/disks/{d}/size", `{"size": 2097152}`, 200},
		{"PATCH /v1/disks/{d}/limit", `{"iops": 0}`, 200},
		{"POST /v1/hosts", `{"name": "h", "initiators": ["iqn.2026-01.test.lab:h"]}`, 200},
		{"PUT /v1/hosts/{h}", `{"name": "h", "initiators": ["iqn.2026-01.test.lab:h"], "networks": [""]}`, 400},
		{"PUT /v1/hosts/{h}", `{"name": "h", "initiators": ["iqn.2026-01.test.lab:h"], "networks": ["127.0.0.0/8"], "chap": {"user": "u", "secret": "chap-secret-0123"}}`, 200},
		{"PATCH /v1/hosts/{h}/limit", `{"bandwidth": 1}`, 200},
		{"POST /v1/exports", `{"disk": "d", "host": "h"}`, 200},
		{"POST /v1/disks/{d}/reopen", "", 200},
		{"POST /v1/snapshots", `{"names": ["absent@s"]}`, 404},
		{"GET /v1/disks/{d}", "", 200},
		{"GET /v1/disks/{" + url.PathEscape(s.path("listed.img")) + "}", "", 200},
		{"DELETE /v1/disks/{" + url.PathEscape(s.path("listed.img")) + "}", "", 403},
		{"GET /v1/hosts/{h}", "", 200},
		{"GET /v1/pools", "", 200},
		{"GET /v1/disks", "", 200},
		{"GET /v1/snapshots", "", 200},
		{"GET /v1/hosts", "", 200},
		{"GET /v1/exports", "", 200},
		{"GET /v1/sessions", "", 200},
		{"GET /v1/status", "", 200},
		{"DELETE /v1/sessions/{1}", "", 204},
		{"DELETE /v1/disks/{d}", "", 409},
		{"DELETE /v1/exports/{d}/{h}", "", 204},
		{"DELETE /v1/hosts/{h}", "", 204},
		{"DELETE /v1/disks/{d}", "", 204},
	} {
		method, path, _ := strings.Cut(step.request, " ")
		status, answer := s.send(method, strings.NewReplacer("{", "", "}", "").Replace(path), step.body)
		if status != step.status {
			t.Fatalf("%s gives %d %s", step.request, status, answer)
		}
		if err := d.check(method, path, step.body, status, answer); err != nil {
			t.Errorf("%s: %v\n%s", step.request, err, answer)
		}
	}
}

func (d document) check(method, path, body string, status int, answer string) error {
	names := regexp.MustCompile(`\{[^}]*\}`)
	for template, operations := range d.Paths {
		operation, found := operations[strings.ToLower(method)]
		if !found || names.ReplaceAllString(template, "*") != names.ReplaceAllString(path, "*") {
			continue
		}
		if body != "" {
			if err := d.validate(operation.RequestBody, body); err != nil {
				return err
			}
		}
		response, listed := operation.Responses[fmt.Sprint(status)]
		switch {
		case !listed:
			return d.validate(operation.Responses["default"], answer)
		case answer == "" && len(response.Content) == 0:
			return nil
		}
		return d.validate(response, answer)
	}
	return fmt.Errorf("the document has no %s %s", method, path)
}
