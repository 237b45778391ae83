#!/usr/bin/env bash
# Renders the Helm chart into a folder, as the files of the kustomize base.
set -euo pipefail
out=$(realpath "$1")
cd "$(dirname "$0")/.."
for name in config rbac daemonset webhook admission policies; do
	PATH=$PWD/.build/e2e/bin:$PATH helm template keybridge deploy/helm/keybridge --namespace keybridge-system --kube-version 1.30.0 \
		--set createNamespace=true,image.repository=keybridge,image.tag= --show-only "templates/$name.yaml" |
		sed 's/ *$//; /^# Source: /d; /^$/d; /managed-by: Helm/d; /helm.sh\/chart:/d; s/\([^ ]\) }$/\1}/; 1{/^---$/d}' >"$out/$name.yaml"
done
