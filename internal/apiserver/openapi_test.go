package apiserver

import (
	"encoding"
	"encoding/json"
	"flag"
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/goiser/goiser/target/api"
)

var updateDocument = flag.Bool("update", false, "write openapi.json anew")

func TestTheOpenAPIDocumentIsCurrent(t *testing.T) {
	text, err := json.MarshalIndent(newGenerator(t).document(), "", "  ")
	check(t, err)
	text = append(text, '\n')
	if *updateDocument {
		check(t, os.WriteFile("openapi.json", text, 0o644))
	} else if string(text) != document {
		t.Error("openapi.json differs from the routes, the Go types or their comments; run: go generate ./internal/apiserver")
	}
}

func TestEachRouteHasAMethodOfTheClient(t *testing.T) {
	for _, route := range routes(Backend{Inventory: new(api.Client)}) {
		if _, found := reflect.TypeFor[*api.Client]().MethodByName(route.name); !found && !slices.Contains([]string{previewPath, documentPath}, route.path) {
			t.Errorf("the client has no %s", route.name)
		}
	}
}

type object = map[string]any

// generator makes the OpenAPI document. Its descriptions are the comments of the package api.
type generator struct {
	t *testing.T
	// comments are keyed by TYPE, TYPE.FIELD and Client.METHOD, and constants by their type.
	comments  map[string]string
	constants map[string][]any
	// known has the schema that stands for each type, which for a struct refers to one of the components.
	known      map[reflect.Type]*jsonschema.Schema
	components map[string]*jsonschema.Schema
}

func newGenerator(t *testing.T) *generator {
	g := &generator{t: t, constants: map[string][]any{}, components: map[string]*jsonschema.Schema{}}
	g.comments = map[string]string{
		"Client.Status":        "Returns the server's portals, disks, sessions and counters.",
		"Client.Reload":        "Applies the configuration again: all of it or nothing. It is on the control socket only.",
		"Client.PreviewReload": "Says what a reload would do, and changes nothing. It is on the control socket only.",
		"Client.OpenAPI":       "Returns this document.",
	}
	g.known = map[reflect.Type]*jsonschema.Schema{
		reflect.TypeFor[time.Time]():       {Type: "string", Format: "date-time"},
		reflect.TypeFor[time.Duration]():   {Type: "integer", Format: "int64"},
		reflect.TypeFor[int64]():           {Type: "integer", Format: "int64"},
		reflect.TypeFor[uint64]():          {Type: "integer", Format: "int64", Minimum: new(0.0)},
		reflect.TypeFor[json.RawMessage](): {Type: "object"},
	}
	paths, err := filepath.Glob("../../target/api/*.go")
	check(t, err)
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)
		check(t, err)
		if file.Name.Name == "api" {
			ast.Inspect(file, g.readDeclaration)
		}
	}
	return g
}

func (g *generator) readDeclaration(node ast.Node) bool {
	note := func(key string, comment *ast.CommentGroup) {
		if g.comments[key] == "" {
			g.comments[key] = strings.Join(strings.Fields(strings.NewReplacer("[", "", "]", "").Replace(comment.Text())), " ")
		}
	}
	switch node := node.(type) {
	case *ast.FuncDecl:
		note("Client."+node.Name.Name, node.Doc)
		return false
	case *ast.ValueSpec:
		if kind, typed := node.Type.(*ast.Ident); typed && len(node.Values) == 1 {
			value, err := strconv.Unquote(node.Values[0].(*ast.BasicLit).Value)
			check(g.t, err)
			g.constants[kind.Name] = append(g.constants[kind.Name], value)
		}
	case *ast.GenDecl:
		if spec, ok := node.Specs[0].(*ast.TypeSpec); ok {
			note(spec.Name.Name, node.Doc)
		}
	case *ast.TypeSpec:
		if fields, ok := node.Type.(*ast.StructType); ok {
			for _, field := range fields.Fields.List {
				for _, name := range field.Names {
					note(node.Name.Name+"."+name.Name, field.Doc)
				}
			}
		}
	}
	return true
}

func (g *generator) document() object {
	paths := map[string]object{}
	all := routes(Backend{Inventory: new(api.Client)})
	for _, route := range all {
		if paths[route.path] == nil {
			paths[route.path] = object{}
		}
		paths[route.path][strings.ToLower(route.method)] = g.operation(route)
	}
	// The server refuses unknown fields in a request. An answer may gain fields, so its schema allows them.
	for _, route := range all {
		if schema := g.components[route.input.Name()]; schema != nil {
			schema.AdditionalProperties = &jsonschema.Schema{Not: new(jsonschema.Schema)}
		}
	}
	return object{
		"openapi": "3.1.0",
		"info": object{
			"title": "The management API of iser-target", "version": "1",
			"description": "The control socket needs no credentials. On the network, a request needs a token or a client certificate. " +
				"Sizes are in bytes. Every request can be repeated safely.",
		},
		"paths":    paths,
		"security": []object{{"token": []string{}}, {"certificate": []string{}}},
		"components": object{
			"schemas":         g.components,
			"securitySchemes": object{"token": object{"type": "http", "scheme": "bearer"}, "certificate": object{"type": "mutualTLS"}},
		},
	}
}

func (g *generator) operation(route route) object {
	content := func(t reflect.Type) object { return object{"application/json": object{"schema": g.schema(t)}} }
	text := object{"type": "string"}
	responses := object{"default": object{"description": "A refusal.", "content": content(reflect.TypeFor[api.Error]())}}
	if route.method == http.MethodDelete {
		responses["204"] = object{"description": "Done."}
	} else {
		responses["200"] = object{"description": "Done.", "content": content(route.output)}
	}
	if route.isReload() {
		responses["409"] = object{"description": "The configuration is refused.", "content": object{"text/plain": object{"schema": text}}}
	}
	operation := object{"operationId": route.name, "description": g.comments["Client."+route.name], "responses": responses}
	if route.input != reflect.TypeFor[none]() {
		operation["requestBody"] = object{"required": true, "content": content(route.input)}
	}
	var parameters []object
	for _, match := range regexp.MustCompile(`\{(\w+)\}`).FindAllStringSubmatch(route.path, -1) {
		parameters = append(parameters, object{"name": match[1], "in": "path", "required": true, "schema": text})
	}
	for _, name := range slices.Sorted(maps.Keys(route.query)) {
		parameters = append(parameters, object{"name": name, "in": "query", "description": route.query[name], "schema": text})
	}
	if parameters != nil {
		operation["parameters"] = parameters
	}
	return operation
}

func (g *generator) schema(t reflect.Type) *jsonschema.Schema {
	g.learn(t)
	schema := g.infer(t)
	if t.Kind() == reflect.Slice && schema.Items != nil {
		schema.Type, schema.Types = "array", nil
	}
	return schema
}

func (g *generator) infer(t reflect.Type) *jsonschema.Schema {
	schema, err := jsonschema.ForType(t, &jsonschema.ForOptions{TypeSchemas: g.known})
	check(g.t, err)
	return schema
}

// learn fills in known for a type and for all that it holds.
func (g *generator) learn(t reflect.Type) {
	ofAPI := t.PkgPath() == reflect.TypeFor[api.Error]().PkgPath()
	switch kind := t.Kind(); {
	case g.known[t] != nil:
	case t.Implements(reflect.TypeFor[encoding.TextMarshaler]()):
		g.known[t] = &jsonschema.Schema{Type: "string"}
	case ofAPI && kind == reflect.String:
		g.known[t] = &jsonschema.Schema{Type: "string", Enum: g.constants[t.Name()]}
	case kind == reflect.Slice, kind == reflect.Pointer, kind == reflect.Map:
		g.learn(t.Elem())
	case kind == reflect.Struct:
		g.learnStruct(t, ofAPI)
	}
}

func (g *generator) learnStruct(t reflect.Type, ofAPI bool) {
	fields := slices.DeleteFunc(reflect.VisibleFields(t), func(f reflect.StructField) bool { return f.Anonymous || !f.IsExported() })
	for _, field := range fields {
		g.learn(field.Type)
	}
	// An embedded struct gives its fields, which a reference to its component would hide.
	known := maps.Clone(g.known)
	for _, field := range reflect.VisibleFields(t) {
		if field.Anonymous {
			delete(g.known, field.Type)
		}
	}
	schema, name := g.infer(t), t.Name()
	g.known, schema.AdditionalProperties = known, nil
	if ofAPI {
		schema.Description = g.comments[name]
		for _, field := range fields {
			g.describeField(schema, t, field)
		}
	} else if !strings.Contains(name, "Status") {
		name = "Status" + name // All the other types are parts of the status.
	}
	if g.components[name] != nil {
		g.t.Fatalf("two types are named %s", name)
	}
	g.components[name], g.known[t] = schema, &jsonschema.Schema{Ref: "#/components/schemas/" + name}
}

func (g *generator) describeField(schema *jsonschema.Schema, t reflect.Type, field reflect.StructField) {
	key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
	if len(field.Index) > 1 {
		t = t.FieldByIndex(field.Index[:len(field.Index)-1]).Type
	}
	property := schema.Properties[key]
	property.Description, property.WriteOnly = g.comments[t.Name()+"."+field.Name], key == "secret"
	if property.Types != nil { // The server sends no null: a list is empty, and a pointer is left out.
		property.Type, property.Types = property.Types[1], nil
	}
}
