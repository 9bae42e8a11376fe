SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := build
.NOTPARALLEL:
export PATH := $(PATH):/usr/sbin:/sbin

# Build tags for `make build`: rdma adds RDMA devices, and needs libibverbs-dev and librdmacm-dev.
TAGS ?=
FUZZTIME ?= 10s
# Flags for `make soak`, such as -seed 2 or, with TAGS=rdma, -rdma ADDRESS.
SOAKFLAGS ?=
# A built copy of SPDK, for `make bench` to measure too.
SPDK ?=
# The name and tag of the image that `make image` builds.
IMAGE ?= localhost/iser-csi:latest

# Each word is a set of tags under which the code must be clean.
tag_sets := none rdma rdma,ceph
lint_version := v2.15.0
tools := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/goiser
linter := $(tools)/golangci-lint-$(lint_version)/golangci-lint
apidiff_version := v0.0.0-20261121134650-e1094eeca1b5
apidiff := $(tools)/apidiff-$(apidiff_version)/apidiff

.PHONY: build demo quick test test-ceph test-csi test-install deps lint bench fuzz soak api api-baseline deb deb-ceph image clean help

build: ## Build iser-target and iser-init into bin/ (TAGS=rdma for RDMA devices)
	$(if $(TAGS),,CGO_ENABLED=0 )go build -tags '$(TAGS)' -o bin/ ./cmd/...

demo: build ## Serve a temporary disk, copy a file in and out over iSER, and measure; needs only Go
	@PATH="$$PWD/bin:$$PATH" test/demo

quick: ## Run the tests that stand beside the code, and check the manual's links; needs only Go, and about a minute
	go test $$(go list ./... | grep -Ev '/goiser/test(/|$$)') ./test/docs

# The second run is for tests of what a build without the tags says. The third needs no cluster.
test: lint api ## Install what is missing, lint, and run every test, the guest's included (Debian 12, root)
	GOISER_REQUIRE_PEERS=1 go test -race -count=1 -timeout 20m -tags rdma ./...
	GOISER_REQUIRE_PEERS=1 go test -race -count=1 \
		$$(grep -rl --include='*_test.go' '^//go:build !\(rdma\|ceph\)' . | xargs dirname | sort -u)
	go test -race -count=1 -tags ceph ./target/backend/rbd

test-ceph: ## Install Ceph, and test rbd: disks and pools on a one-node cluster in a temporary folder (root)
	test/guest/run --install
	test/guest/run --install-ceph
	GOISER_REQUIRE_PEERS=1 go test -race -count=1 -parallel 4 -tags ceph ./target/backend/rbd ./test/ceph

# The driver is a Go module of its own, so no other target downloads its dependencies.
test-csi: deps ## Fetch Kubernetes, then lint and test the CSI driver, its image and its chart (root; needs micromamba)
	cd csi; CGO_ENABLED=0 go vet ./...; for tags in $(tag_sets); do go vet -tags $$tags ./...; done; '$(linter)' run --build-tags rdma
	tools=$$(csi/test/install); PATH="$$PATH:$$tools" GOISER_REQUIRE_PEERS=1 go -C csi test -race -count=1 -timeout 25m ./...

deps: $(linter) ## Install the linter, the peers and the guest's kernel; starts no service
	test/guest/run --install

$(linter):
	GOBIN='$(@D)' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(lint_version)

# go vet compiles the tests too.
lint: deps ## Compile, vet and lint all code and tests, under every build tag and without cgo
	CGO_ENABLED=0 go build ./...
	CGO_ENABLED=0 go vet ./...
	for tags in $(tag_sets); do \
		go build -tags $$tags ./...; go vet -tags $$tags ./...; '$(linter)' run --build-tags $$tags; \
	done

bench: build deps ## Measure beside tgt, gotgt, LIO, fio, the floor and SPDK=FOLDER, and draw docs/speed.svg (root; a quiet machine)
	go test ./test/bench -run '^$$' -bench 'Peers|Sessions|Idle|Trickle|LoginStorm|Neighbours' -benchtime 1x -timeout 30m -chart ../../docs/speed.svg
	unshare -n sh -c 'ip link set lo up && sysctl -qw net.ipv4.tcp_congestion_control=reno && "$$@"' - \
		go test ./test/bench -run '^$$' -bench OneCore -benchtime 1x -timeout 30m -rounds 5 -time 2s -spdk '$(abspath $(SPDK))'
	go test ./test/bench -run '^$$' -bench Peers -benchtime 1x -dir /var/tmp
	go test ./test/engine -run '^$$' -bench . -count 5
	go test -tags rdma ./verbs/ibv -run '^$$' -bench Pairs
	go test ./test/stalls -run '^$$' -bench . -benchtime 1x
	go test ./test/manage/inventory -run '^$$' -bench Changes -benchtime 1x
	go test ./test/pools -run '^$$' -bench . -benchtime 3x
	go test -v -count 3 ./test/manage/postgres
	test/bench/media/run
	test/bench/guest

# Now and then Go reports the end of FUZZTIME itself as a failure. That has no input to go with it.
fuzz: ## Run every fuzz target for FUZZTIME (10s) each
	@log=$$(mktemp); trap 'rm "$$log"' EXIT; \
	go test -list '^Fuzz' ./... | awk '/^Fuzz/ {names[n++] = $$1} /^ok/ {while (n) print $$2, names[--n]}' | \
		while read -r package name; do \
			echo "$$package: $$name"; \
			go test -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZTIME) "$$package" | tee "$$log" || \
				[[ $$(grep -A2 '^--- FAIL' "$$log" | tail -n +2 | xargs) == 'context deadline exceeded FAIL' ]]; \
		done

$(apidiff):
	GOBIN='$(@D)' go install golang.org/x/exp/cmd/apidiff@$(apidiff_version)

# apidiff succeeds whatever it finds. A file's name is its package's folder, with dots for slashes.
api: $(apidiff) ## Check that nothing exported has changed in a way that breaks its users
	@broken=$$(for name in $$(ls test/compat/api); do \
		'$(apidiff)' -incompatible test/compat/api/$$name ./$${name//.//} | sed "s/^-/$$name:/" || exit; \
	done); [[ -z $$broken ]] || { echo "$$broken"; exit 1; }

api-baseline: $(apidiff) ## Record the exported API anew, after adding to it
	rm -rf test/compat/api && mkdir test/compat/api
	for folder in $$(go list ./... | cut -d/ -f4- | grep -Ev '^(cmd|test)(/|$$)|(^|/)internal(/|$$)'); do \
		GOFLAGS=-trimpath '$(apidiff)' -w test/compat/api/$${folder//\//.} ./$$folder; \
	done

soak: ## Run 64 sessions of verified I/O through 20 minutes of random faults (root)
	go test -v -count=1 -timeout 40m -tags '$(TAGS)' ./test/soak -run '^TestSoak$$' -time 20m -faults 2000 -sessions 64 $(SOAKFLAGS)

deb: ## Build the Debian package, with RDMA, into dist/
	packaging/build-deb goiser dist

deb-ceph: ## The same with Ceph too; needs librbd-dev
	packaging/build-deb goiser-ceph dist

image: ## Build the CSI driver's container image as dist/iser-csi.tar, named IMAGE; needs no container engine
	csi/build-image '$(IMAGE)' dist/iser-csi.tar

test-install: ## Run the README's quick start from the package and from go install (root)
	GOISER_REQUIRE_PEERS=1 go test -count=1 ./test/admin -run Install -install

clean: ## Remove what was built
	rm -rf bin dist

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' $(MAKEFILE_LIST)
