VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
BUILD   := $(CURDIR)/.build
STAMP   := -X github.com/containernetworking/plugins/pkg/utils/buildversion.BuildVersion
GOFLAGS += -trimpath

export CGO_ENABLED := 0
export GOFLAGS

.PHONY: build image tools demo demo-shell test soak fuzz e2e lint clean

## build: static binaries in bin/
build:
	go build -ldflags '-s -w $(STAMP)=$(VERSION)' -o bin/ ./plugins/... ./cmd/...

## image: the container image for Kubernetes, as dist/keybridge-image.tar; needs podman or docker, but no registry
IMAGE   ?= localhost/keybridge:dev
BUILDER ?= $(if $(shell command -v podman),podman,docker)
image: build
	mkdir -p dist && rm -f dist/keybridge-image.tar
	$(BUILDER) build -t $(IMAGE) -f Dockerfile bin
	$(BUILDER) save -o dist/keybridge-image.tar $(IMAGE)

# The real programs that the demo and the tests run, at the versions in go.mod.
# Nomad sends no CHECK unless bridge has a version stamp.
tools: $(BUILD)/tools/.stamp
$(BUILD)/tools/.stamp: go.mod
	go build -ldflags "-s -w $(STAMP)=$$(go list -m -f '{{.Version}}' github.com/containernetworking/plugins)" -o $(@D)/ tool
	mv $(@D)/wireguard $(@D)/wireguard-go
	touch $@

## demo: the main job, in throwaway namespaces
## demo-shell: a prompt in the same lab
demo demo-shell: build tools
	@go build -o $(BUILD)/demo ./test/demo
	@KEYBRIDGE_BUILT=1 $(BUILD)/demo $(@:demo%=%)

## test: unit and integration tests; needs only Go
test: build tools
	KEYBRIDGE_BUILT=1 go test -count=1 -parallel 4 ./...

## soak: kill ADD and DEL at random moments, 1,000 times each
soak: build tools
	KEYBRIDGE_BUILT=1 KEYBRIDGE_KILL_ROUNDS=1000 go test -count=1 -timeout 60m -v -run SurvivesKills ./test/integration

## fuzz: each parser for FUZZTIME
FUZZTIME ?= 1m
fuzz:
	for package in pkg/cniargs pkg/wgconf internal/config; do go test -run '^$$' -fuzz FuzzParse -fuzztime $(FUZZTIME) ./$$package || exit; done

## e2e: the tests that need the programs of scripts/install-e2e.sh
e2e: build tools
	go test -c -tags vm -o $(BUILD)/vm.test ./test/integration
	$(MAKE) demo
	KEYBRIDGE_BUILT=1 scripts/in-cgroup.sh go test -count=1 -timeout 60m -tags e2e ./test/e2e/...

## lint: formatting, go vet and golangci-lint, on tests too
lint:
	go vet -tags e2e,vm ./...
	PATH="$(BUILD)/e2e/bin:$$PATH" golangci-lint run --build-tags e2e,vm ./...

clean:
	rm -rf bin dist $(BUILD)
