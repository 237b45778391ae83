VERSION ?= $(shell git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null || echo v0.0.0-g$$(git describe --always --dirty 2>/dev/null || echo unknown))

PREFIX      ?= /usr/local
CNI_BIN_DIR ?= /opt/cni/bin
IMAGE       ?= localhost/keybridge:dev
BUILDER     ?= $(if $(shell command -v podman),podman,docker)
FUZZTIME    ?= 1m
STEPS       ?= 20000
LABS        ?= 4
SEED        ?= 1
# The last release. make peers tests the upgrade from it, and make apidiff compares the API of pkg/ with it.
RELEASE     := 6e9f2e4

COMMANDS := keybridgectl keybridge-runc keybridge-gateway
# podman looks for hooks only here, whatever the prefix.
HOOK     := /usr/share/containers/oci/hooks.d/keybridge.json

# A chart can read only its own folder.
MONITORING  := deploy/prometheus/alerts.yaml deploy/grafana/keybridge.json
CHART_FILES := deploy/helm/keybridge/files deploy/helm/keybridge-gateway/files

BIN   := bin
BUILD := $(CURDIR)/.build
NFPM  := $(BUILD)/nfpm
LAST  := $(BUILD)/released
# The reference plugins' variable, so that a runtime reads keybridge's version as it reads theirs.
STAMP := -s -w -X github.com/containernetworking/plugins/pkg/utils/buildversion.BuildVersion

export CGO_ENABLED := 0
export GOFLAGS += -trimpath
# Tells the lab that it need not call make itself.
export KEYBRIDGE_BUILT := 1

.PHONY: build node tools demo demo-shell test race soak fuzz e2e e2e-programs e2e-tests peers apidiff bench lint manifests install uninstall image dist clean

## build: static binaries in bin/
build: node
	go build -ldflags '$(STAMP)=$(VERSION)' -o $(BIN)/ ./cmd/keybridge-webhook

# All but the webhook, which takes longest to build.
node:
	go build -ldflags '$(STAMP)=$(VERSION)' -o $(BIN)/ ./plugins/keybridge $(COMMANDS:%=./cmd/%)

# The real programs that the demo and the tests run, at the versions in go.mod.
# Nomad sends no CHECK unless bridge has a version stamp.
tools: $(BUILD)/tools/.stamp
$(BUILD)/tools/.stamp: go.mod
	go build -ldflags "$(STAMP)=$$(go list -m -f '{{.Version}}' github.com/containernetworking/plugins)" -o $(@D)/ tool
	mv $(@D)/wireguard $(@D)/wireguard-go
	touch $@

## demo: the main job, in throwaway namespaces
## demo-shell: a prompt in the same lab
demo demo-shell: node tools
	@go build -o $(BUILD)/demo ./test/demo
	@$(BUILD)/demo $(@:demo%=%)

## test: unit and integration tests; needs only Go
test: node tools
	go test -count=1 -timeout 20m -parallel 8 ./...

## race: the unit tests, and the agent and the gateway at work, under the race detector; needs a C compiler and root
race: node tools
	@# The tests of the webhook and of package health start no goroutine, and would take half of the time.
	CGO_ENABLED=1 go test -race -count=1 $$(go list ./cmd/... ./internal/... ./pkg/... | grep -v -e 'webhook$$' -e '/health$$')
	CGO_ENABLED=1 go build -race -o $(BUILD)/race/ ./cmd/keybridgectl ./cmd/keybridge-gateway
	cp $(BIN)/keybridge $(BUILD)/race/
	KEYBRIDGE_TEST_BIN=$(BUILD)/race go test -count=1 -parallel 4 ./test/integration \
		-run 'TunnelFailsOver|TunnelKeepsAForwardedPort|TunnelHasAStatusPort|AgentRotates|TunnelsShareATicket|TunnelMovesToAStandbyGateway|TunnelFollowsItsGateway'

## soak: the model test, with STEPS random calls and faults from SEED on, shared among LABS that run side by side
soak: node tools
	KEYBRIDGE_MODEL_STEPS=$(STEPS) KEYBRIDGE_MODEL_SEED=$(SEED) KEYBRIDGE_MODEL_LABS=$(LABS) \
		go test -count=1 -timeout 0 -parallel $(LABS) -v -run TunnelModel ./test/integration

## fuzz: each parser for FUZZTIME. By default Go would spend a minute of that on shrinking each new input.
fuzz:
	for target in pkg/cniargs:Parse pkg/wgconf:Parse pkg/wgconf:Ticket internal/cni/config:Parse internal/resolve/enrol:Request \
		internal/gateway/config:Config internal/gateway:Identity; do \
		go test -run '^$$' -fuzz Fuzz$${target#*:} -fuzztime $(FUZZTIME) -fuzzminimizetime 100x ./$${target%:*} || exit; \
	done

## e2e: the tests that need root, and the programs of scripts/install-e2e.sh
e2e: e2e-programs
	$(MAKE) e2e-tests

e2e-programs: build tools dist
	go test -c -tags vm -o $(BUILD)/vm.test ./test/integration

# Each part keeps about one core busy. Two run at a time, since more would make tests with a deadline fail. The longest come first.
E2E_PARTS := e2e-kernel e2e-host e2e-cluster e2e-lab e2e-stores e2e-rootless e2e-cgroups
.PHONY: $(E2E_PARTS)
e2e-tests:
	@$(MAKE) --no-print-directory -j 2 --keep-going $(E2E_PARTS)

E2E = @scripts/timed.sh $@ scripts/in-cgroup.sh go test -count=1 -timeout 45m -tags e2e ./test/e2e
e2e-host:
	$(E2E) -v -run '^TestRealHost$$'
e2e-cluster:
	$(E2E) -v -run '^TestRealCluster$$'
e2e-kernel:
	$(E2E) -v -run '^TestKernelEngine$$'
e2e-rootless:
	$(E2E) -v -run '^TestRealHostWithoutRoot$$'
e2e-stores:
	$(E2E) -run 'Nomad|Vault'
e2e-lab:
	$(E2E) -skip '^Test(RealHost|RealCluster|KernelEngine|RealHostWithoutRoot)$$|Nomad|Vault'
e2e-cgroups:
	@scripts/timed.sh $@ scripts/in-cgroup.sh go test -count=1 -tags e2e -run 'Cgroup|QBittorrent' ./test/integration

## peers: the tests on programs that take minutes to build from source, among them the last release's; needs what e2e does
peers: build tools dist $(LAST)/keybridge.deb
	scripts/build-peers.sh
	go test -count=1 -tags peers -run Upgrade ./test/integration
	go test -c -tags peers -o $(BUILD)/peers.test ./test/integration
	scripts/run-in-vm.sh env KEYBRIDGE_BUILT=1 KEYBRIDGE_TEST_ENGINE=kernel $(BUILD)/peers.test -test.parallel=1 -test.run=QBittorrent
	scripts/in-cgroup.sh go test -count=1 -timeout 90m -tags e2e,peers -run 'Peers|Upgrade|HostSharesOneKey' ./test/e2e

# The last release's source. The stamp has its commit in its name, so a new RELEASE replaces the folder.
LAST_SOURCE := $(LAST)/.$(RELEASE)
$(LAST_SOURCE):
	rm -rf $(LAST) && mkdir -p $(LAST) && git archive $(RELEASE) | tar -x -C $(LAST)
	touch $@

$(LAST)/keybridge.deb: $(LAST_SOURCE) $(NFPM)
	$(MAKE) -C $(LAST) build VERSION=v0.0.0-g$(RELEASE)
	mkdir -p $(LAST)/.build && ln -sfn ../bin $(LAST)/.build/package
	cd $(LAST) && ARCH=amd64 VERSION=v0.0.0-0 $(NFPM) package -f deploy/nfpm.yaml -p deb -t $@

## apidiff: fail if pkg/ would break a program that was written against the last release
apidiff: $(LAST_SOURCE) $(BUILD)/apidiff
	set -e; for package in $$(cd $(LAST) && go list ./pkg/...); do \
		(cd $(LAST) && $(BUILD)/apidiff -w $(BUILD)/released.api $$package); \
		breaks=$$($(BUILD)/apidiff -incompatible $(BUILD)/released.api $$package); \
		[ -z "$$breaks" ] || { echo "$$package: $$breaks"; exit 1; }; \
	done

$(BUILD)/apidiff:
	GOBIN=$(BUILD) go install golang.org/x/exp/cmd/apidiff@v0.0.0-20261121134650-e1094eeca1b5

## bench: keybridge beside its rivals; needs what e2e does
bench: build tools
	go build -o $(BUILD)/bench ./test/bench
	@# Copied, as every installed program is. Fresh from the linker it lies in small pages, and starts more slowly.
	for program in $(BIN)/* $(BUILD)/tools/*; do cp $$program $$program.new && mv $$program.new $$program; done
	scripts/in-cgroup.sh $(BUILD)/bench $(BENCHFLAGS)
	scripts/in-cgroup.sh go test -tags e2e -run '^$$' -bench Stores -benchtime 50x ./test/e2e
	scripts/in-cgroup.sh go test -tags e2e -run '^$$' -bench PlainStart -benchtime 100x ./test/e2e
	scripts/in-cgroup.sh go test -count=1 -tags e2e -v -run '^Test(NomadTellsOfChanges|Kubernetes)$$' ./test/e2e | grep 'counts after'
	go test -run '^$$' -bench Routes -benchtime 3x ./test/integration

## lint: formatting, go vet and golangci-lint, on tests too; the alerts; the chart against the base
lint:
	go vet -tags e2e,vm,peers ./...
	@# The cache holds absolute paths, so another checkout's would hide this one's nolint comments.
	GOLANGCI_LINT_CACHE=$(BUILD)/lint PATH="$(BUILD)/e2e/bin:$$PATH" golangci-lint run --build-tags e2e,vm,peers ./...
	PATH="$(BUILD)/e2e/debian/usr/bin:$$PATH" promtool test rules deploy/prometheus/alerts_test.yaml
	for copy in $(CHART_FILES); do for file in $(MONITORING); do cmp $$file $$copy/$${file##*/} || exit; done; done
	PATH="$(BUILD)/e2e/bin:$$PATH" helm lint --quiet --kube-version 1.30.0 deploy/helm/keybridge
	PATH="$(BUILD)/e2e/bin:$$PATH" helm lint --quiet --kube-version 1.30.0 deploy/helm/keybridge-gateway \
		-f deploy/kubernetes/examples/gateway-values.yaml --set-json "config=$$(cat deploy/gateway/replicas.json)"
	mkdir -p $(BUILD)/manifests && scripts/render-manifests.sh $(BUILD)/manifests
	diff -r -x kustomization.yaml $(BUILD)/manifests deploy/kubernetes/base

## manifests: render the kustomize base from the Helm chart, and give the charts their copies of the alerts and the dashboard
manifests:
	for copy in $(CHART_FILES); do install -D -m 644 -t $$copy $(MONITORING); done
	scripts/render-manifests.sh deploy/kubernetes/base

## install: what make build has built, onto this node or below DESTDIR. It builds nothing, since sudo's PATH may lack Go.
install:
	@[ -x $(BIN)/keybridge ] || { echo "nothing is built: run make build first, without sudo"; exit 1; }
	install -D -m 755 $(BIN)/keybridge "$(DESTDIR)$(CNI_BIN_DIR)/keybridge"
	install -D -m 755 -t "$(DESTDIR)$(PREFIX)/bin" $(addprefix $(BIN)/,$(COMMANDS))
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib/systemd/system" deploy/systemd/*.service
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib/systemd/user" deploy/systemd/user/*.service
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/keybridge/conflist" conflist/*.conflist
	install -D -m 644 -t "$(DESTDIR)/etc/containers/containers.conf.d" deploy/podman/50-keybridge.conf
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/keybridge/examples" deploy/systemd/examples/* deploy/compose/* deploy/podman/web.container
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/keybridge/examples" deploy/apparmor/keybridgectl
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/keybridge/monitoring" $(MONITORING) deploy/prometheus/prometheus.yaml
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/keybridge-gateway" deploy/gateway/*
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/keybridge" README.md CHANGELOG.md
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/keybridge/docs" docs/*.md
	ln -sfn ../../bin/keybridge-runc "$(DESTDIR)$(PREFIX)/share/keybridge/annotation-needs-the-runtime-keybridge-runc"
	sed 's|/usr/share/|$(PREFIX)/share/|' deploy/podman/keybridge-hook.json | install -D -m 644 /dev/stdin "$(DESTDIR)$(HOOK)"
	install -d -m 700 "$(DESTDIR)/etc/keybridge/secrets"

## uninstall: all of that but the secrets. The runtime keybridge-auto of keybridgectl setup stays, and becomes a stub.
uninstall:
	[ -n "$(DESTDIR)" ] || [ ! -x "$(PREFIX)/bin/keybridgectl" ] || "$(PREFIX)/bin/keybridgectl" check-unused
	rm -f "$(DESTDIR)$(HOOK)" "$(DESTDIR)$(PREFIX)/lib/systemd/user/keybridge-agent.service"
	rm -f "$(DESTDIR)$(CNI_BIN_DIR)/keybridge" $(addprefix "$(DESTDIR)$(PREFIX)"/,$(COMMANDS:%=bin/%) $(patsubst deploy/systemd/%,lib/systemd/system/%,$(wildcard deploy/systemd/*.service)))
	rm -rf $(addprefix "$(DESTDIR)$(PREFIX)"/share/,keybridge keybridge-gateway doc/keybridge) "$(DESTDIR)/etc/containers/containers.conf.d/50-keybridge.conf"

## image: the container image, as dist/keybridge-image.tar; needs podman or docker, but no registry
image: build
	mkdir -p dist && rm -f dist/keybridge-image.tar
	$(BUILDER) build -t $(IMAGE) -f Dockerfile $(BIN)
	$(BUILDER) save -o dist/keybridge-image.tar $(IMAGE)

## dist: tarballs, .deb and .rpm for amd64 and arm64 in dist/, with checksums
dist: $(NFPM)
	rm -f dist/*.deb dist/*.rpm dist/*.tar.gz && mkdir -p dist
	set -e; for arch in amd64 arm64; do \
		GOARCH=$$arch $(MAKE) node BIN=$(BUILD)/package VERSION=$(VERSION); \
		tar -czf dist/keybridge-$(VERSION)-linux-$$arch.tar.gz --owner=0 --group=0 \
			--transform 's|^|keybridge/|;s|^keybridge/.build/package/|keybridge/bin/|' \
			Makefile README.md CHANGELOG.md CONTRIBUTING.md docs conflist deploy $(addprefix .build/package/,keybridge $(COMMANDS)); \
		for format in deb rpm; do for file in deploy/nfpm*.yaml; do ARCH=$$arch VERSION=$(VERSION) $(NFPM) package -f $$file -p $$format -t dist/; done; done; \
	done
	cd dist && sha256sum *.deb *.rpm *.tar.gz >SHA256SUMS

$(NFPM):
	GOBIN=$(BUILD) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0

clean:
	rm -rf $(BIN) dist $(BUILD)
