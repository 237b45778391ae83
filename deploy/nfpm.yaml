# For make dist, which sets the variables.
name: keybridge
arch: ${ARCH}
version: ${VERSION}
section: net
maintainer: keybridge maintainers
description: CNI plugin that gives a workload its own WireGuard tunnel, behind a kill switch
recommends: [containernetworking-plugins, iptables, passt]
contents:
  - {src: .build/package/keybridge, dst: /opt/cni/bin/keybridge, file_info: {mode: 0755}}
  - {src: .build/package/keybridgectl, dst: /usr/bin/keybridgectl, file_info: {mode: 0755}}
  - {src: .build/package/keybridge-runc, dst: /usr/bin/keybridge-runc, file_info: {mode: 0755}}
  - {src: deploy/systemd/keybridge-netns@.service, dst: /usr/lib/systemd/system/keybridge-netns@.service, file_info: {mode: 0644}}
  - {src: deploy/systemd/keybridge-agent.service, dst: /usr/lib/systemd/system/keybridge-agent.service, file_info: {mode: 0644}}
  - {src: deploy/systemd/user/keybridge-agent.service, dst: /usr/lib/systemd/user/keybridge-agent.service, file_info: {mode: 0644}}
  - {src: conflist/*.conflist, dst: /usr/share/keybridge/conflist/, file_info: {mode: 0644}}
  - {src: deploy/podman/50-keybridge.conf, dst: /etc/containers/containers.conf.d/50-keybridge.conf, type: config, file_info: {mode: 0644}}
  - {src: deploy/podman/keybridge-hook.json, dst: /usr/share/containers/oci/hooks.d/keybridge.json, file_info: {mode: 0644}}
  - {type: symlink, src: /usr/bin/keybridge-runc, dst: /usr/share/keybridge/annotation-needs-the-runtime-keybridge-runc}
  - {src: deploy/systemd/examples/*, dst: /usr/share/keybridge/examples/, file_info: {mode: 0644}}
  - {src: deploy/podman/web.container, dst: /usr/share/keybridge/examples/web.container, file_info: {mode: 0644}}
  - {src: deploy/compose/*, dst: /usr/share/keybridge/examples/, file_info: {mode: 0644}}
  - {src: deploy/apparmor/keybridgectl, dst: /usr/share/keybridge/examples/keybridgectl, file_info: {mode: 0644}}
  - {src: deploy/prometheus/alerts.yaml, dst: /usr/share/keybridge/monitoring/alerts.yaml, file_info: {mode: 0644}}
  - {src: deploy/prometheus/prometheus.yaml, dst: /usr/share/keybridge/monitoring/prometheus.yaml, file_info: {mode: 0644}}
  - {src: deploy/grafana/keybridge.json, dst: /usr/share/keybridge/monitoring/keybridge.json, file_info: {mode: 0644}}
  - {src: README.md, dst: /usr/share/doc/keybridge/README.md, file_info: {mode: 0644}}
  - {src: CHANGELOG.md, dst: /usr/share/doc/keybridge/CHANGELOG.md, file_info: {mode: 0644}}
  - {src: docs/*.md, dst: /usr/share/doc/keybridge/docs/, file_info: {mode: 0644}}
  - {type: dir, dst: /etc/keybridge/secrets, file_info: {mode: 0700}}

scripts:
  postinstall: deploy/packages/postinstall.sh
  preremove: deploy/packages/preremove.sh
  postremove: deploy/packages/postremove.sh
