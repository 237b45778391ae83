# make manifests renders the other files here from deploy/helm/keybridge.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - config.yaml
  - rbac.yaml
  - daemonset.yaml
  - webhook.yaml
  - admission.yaml
  - policies.yaml

# To use a registry, set newName and newTag here.
images:
  - name: keybridge
    newName: localhost/keybridge
    newTag: dev

# The guard runs the webhook's own image.
replacements:
  - source: {kind: Deployment, name: keybridge-webhook, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment, name: keybridge-webhook}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=GUARD_IMAGE].value"]
