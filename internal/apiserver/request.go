package apiserver

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"reflect"
	"strings"
	"unicode/utf8"

	"github.com/goiser/goiser/target/api"
)

// read returns a request's body as a value of the route's input type. It refuses whatever it does not
// know, since a misspelt read_only that was ignored would grant writes.
func (rt route) read(w http.ResponseWriter, r *http.Request) (any, error) {
	if rt.isReload() { // These routes have always ignored what they do not know.
		return none{}, nil
	}
	if err := rt.checkQuery(r.URL.RawQuery); err != nil {
		return nil, err
	}
	body, err := readBody(w, r)
	if err != nil {
		return nil, err
	}
	body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff")))
	switch {
	case len(body) == 0 && rt.input == reflect.TypeFor[none]():
		return none{}, nil
	case !bytes.HasPrefix(body, []byte("{")):
		return nil, api.Invalid.Errorf("the request's body is not a JSON object; send one as %s describes", documentPath)
	case !utf8.Valid(body): // The decoder would replace the bytes, and so change a name or a secret.
		return nil, api.Invalid.Errorf("the request's body is not UTF-8; convert it")
	}
	input := reflect.New(rt.input)
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(input.Interface()); err != nil {
		return nil, explainJSON(err)
	}
	if decoder.InputOffset() != int64(len(body)) {
		return nil, api.Invalid.Errorf("the request's body goes on after its JSON object; send one object")
	}
	return input.Elem().Interface(), nil
}

func (rt route) checkQuery(query string) error {
	values, err := url.ParseQuery(query)
	if err != nil {
		return api.Invalid.Errorf("the query cannot be read; escape its values")
	}
	for parameter, given := range values {
		switch {
		case rt.query[parameter] == "":
			return api.Invalid.Errorf("this route has no parameter %.40q; see %s", parameter, documentPath)
		case len(given) != 1 || given[0] == "":
			return api.Invalid.Errorf("the parameter %s is empty or repeated; give one value, or leave it out", parameter)
		}
	}
	return nil
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	tooLarge := api.TooLarge.Errorf("the request is over %d bytes; ask for less at once", api.MaxRequestSize)
	if r.ContentLength > api.MaxRequestSize {
		w.Header().Set("Connection", "close") // Otherwise net/http would wait for the body before it answers.
		return nil, tooLarge
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, api.MaxRequestSize))
	switch {
	case errors.As(err, new(*http.MaxBytesError)):
		return nil, tooLarge
	case err != nil:
		return nil, api.Invalid.Errorf("the request's body did not arrive whole within %v; send it again", clientTimeout)
	}
	return body, nil
}

// explainJSON rewords a decoding error, because the decoder's message can quote a value, which may be a secret.
func explainJSON(err error) error {
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return api.Invalid.Errorf("the request's body is not valid JSON at byte %d; correct it", syntax.Offset)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return api.Invalid.Errorf("the field %s has a value of the wrong type or range; give %s", mismatch.Field, describeType(mismatch.Type))
	}
	if field, ok := strings.CutPrefix(err.Error(), "json: unknown field "); ok {
		return api.Invalid.Errorf("the request has the unknown field %.40s; see %s for the fields that this server takes", field, documentPath)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return api.Invalid.Errorf("the request's body ends in the middle of its JSON; send all of it")
	}
	// Networks are the only values that are parsed from a string.
	return api.Invalid.Errorf("a network is not an address with a prefix length; write one like 192.0.2.0/24")
}

func describeType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Int, reflect.Int64:
		return "a whole number below 2^63, without quotes or a unit"
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string"
	case reflect.Slice:
		return "an array"
	}
	return "what " + documentPath + " describes"
}
