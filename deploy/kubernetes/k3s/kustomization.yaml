apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: keybridge, namespace: keybridge-system}
      spec:
        template:
          spec:
            volumes:
              - name: cni-bin
                hostPath: {path: /var/lib/rancher/k3s/data/cni}
              - name: cni-conf
                hostPath: {path: /var/lib/rancher/k3s/agent/etc/cni/net.d}
