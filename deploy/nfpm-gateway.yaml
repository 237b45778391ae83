# For make dist, which sets the variables.
name: keybridge-gateway
arch: ${ARCH}
version: ${VERSION}
section: net
maintainer: keybridge maintainers
description: WireGuard server that gives keybridge's workloads keys and a fixed address, by tickets
contents:
  - {src: .build/package/keybridge-gateway, dst: /usr/bin/keybridge-gateway, file_info: {mode: 0755}}
  - {src: deploy/systemd/keybridge-gateway.service, dst: /usr/lib/systemd/system/keybridge-gateway.service, file_info: {mode: 0644}}
  - {src: deploy/gateway/*, dst: /usr/share/keybridge-gateway/, file_info: {mode: 0644}}
  - {src: deploy/prometheus/alerts.yaml, dst: /usr/share/keybridge-gateway/monitoring/alerts.yaml, file_info: {mode: 0644}}
  - {src: deploy/prometheus/prometheus.yaml, dst: /usr/share/keybridge-gateway/monitoring/prometheus.yaml, file_info: {mode: 0644}}
  - {src: deploy/grafana/keybridge.json, dst: /usr/share/keybridge-gateway/monitoring/keybridge.json, file_info: {mode: 0644}}
  - {src: README.md, dst: /usr/share/doc/keybridge-gateway/README.md, file_info: {mode: 0644}}
  - {src: CHANGELOG.md, dst: /usr/share/doc/keybridge-gateway/CHANGELOG.md, file_info: {mode: 0644}}
  - {src: docs/*.md, dst: /usr/share/doc/keybridge-gateway/docs/, file_info: {mode: 0644}}
scripts:
  postinstall: deploy/packages/gateway-postinstall.sh
  preremove: deploy/packages/gateway-preremove.sh
