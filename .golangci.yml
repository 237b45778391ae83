version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - gocritic
    - lll
    - misspell
    - nolintlint
    - revive
    - testifylint
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    lll: {line-length: 140, tab-width: 4}
    # The layers of docs/architecture.md. Each rule lists all that its packages may import from this module.
    depguard:
      rules:
        spec:
          files: ["**/internal/spec/*.go", "!$test"]
          list-mode: strict
          allow: [fmt, net/netip, slices, time, github.com/keybridge-cni/keybridge/pkg/secret]
        health:
          files: ["**/internal/health/*.go", "!$test"]
          list-mode: strict
          allow: [cmp, slices, time]
        wgconf:
          files: ["**/pkg/wgconf/*.go", "**/pkg/secret/*.go", "**/internal/fault/*.go", "**/internal/spelling/*.go", "**/internal/cidr/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/keybridge-cni/keybridge/pkg/secret
            - github.com/keybridge-cni/keybridge/internal/spec
            - github.com/keybridge-cni/keybridge/internal/spelling
          deny:
            - {pkg: github.com/keybridge-cni/keybridge, desc: these packages are at the bottom}
            - {pkg: github.com/containernetworking, desc: these packages know nothing of CNI}
        settings:
          files: ["**/pkg/cniargs/*.go", "**/internal/settings/*.go", "**/internal/placeholder/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/keybridge-cni/keybridge/internal/cidr
            - github.com/keybridge-cni/keybridge/internal/fault
            - github.com/keybridge-cni/keybridge/internal/placeholder
            - github.com/keybridge-cni/keybridge/internal/settings
            - github.com/keybridge-cni/keybridge/internal/spec
            - github.com/keybridge-cni/keybridge/internal/spelling
            - github.com/keybridge-cni/keybridge/internal/strictjson
          deny:
            - {pkg: github.com/keybridge-cni/keybridge, desc: the settings are read before anything is looked up}
        resolve:
          files: ["**/internal/resolve/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/keybridge-cni/keybridge/pkg
            - github.com/keybridge-cni/keybridge/internal/cidr
            - github.com/keybridge-cni/keybridge/internal/fault
            - github.com/keybridge-cni/keybridge/internal/placeholder
            - github.com/keybridge-cni/keybridge/internal/resolve
            - github.com/keybridge-cni/keybridge/internal/settings
            - github.com/keybridge-cni/keybridge/internal/spec
            - github.com/keybridge-cni/keybridge/internal/spelling
            - github.com/keybridge-cni/keybridge/internal/strictjson
          deny:
            - {pkg: github.com/keybridge-cni/keybridge, desc: resolve needs no privileges and knows no verb}
            - {pkg: github.com/vishvananda, desc: resolve does not touch the network}
        gateway:
          files: ["**/internal/gateway/*.go", "!$test"]
          list-mode: lax
          deny:
            - {pkg: github.com/keybridge-cni/keybridge/internal/cni, desc: the gateway is no node}
            - {pkg: github.com/keybridge-cni/keybridge/internal/reconcile, desc: the gateway is no node}
        runner:
          files: ["**/internal/runner/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: github.com/keybridge-cni/keybridge/internal/cni$, desc: a front end calls the plugin through libcni}
        datapath:
          files: ["**/internal/datapath/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/keybridge-cni/keybridge/pkg/secret
            - github.com/keybridge-cni/keybridge/internal/cidr
            - github.com/keybridge-cni/keybridge/internal/datapath
            - github.com/keybridge-cni/keybridge/internal/fault
            - github.com/keybridge-cni/keybridge/internal/spec
          deny:
            - {pkg: github.com/keybridge-cni/keybridge, desc: the datapath takes a spec and nothing else}
            - {pkg: github.com/hashicorp, desc: the datapath imports no store client}
            - {pkg: k8s.io, desc: the datapath imports no store client}
        reconcile:
          files: ["**/internal/reconcile/*.go", "**/internal/state/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/keybridge-cni/keybridge/pkg/secret
            - github.com/keybridge-cni/keybridge/internal/cidr
            - github.com/keybridge-cni/keybridge/internal/datapath
            - github.com/keybridge-cni/keybridge/internal/fault
            - github.com/keybridge-cni/keybridge/internal/health
            - github.com/keybridge-cni/keybridge/internal/resolve/identity$
            - github.com/keybridge-cni/keybridge/internal/settings$
            - github.com/keybridge-cni/keybridge/internal/resolve/store$
            - github.com/keybridge-cni/keybridge/internal/spec
            - github.com/keybridge-cni/keybridge/internal/state
          deny:
            - {pkg: github.com/keybridge-cni/keybridge, desc: the reconciler asks no store and runs no delegate}
  exclusions:
    presets:
      - std-error-handling
    rules:
      - {path: '_test\.go$|^test/', linters: [lll]}
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/keybridge-cni/keybridge
