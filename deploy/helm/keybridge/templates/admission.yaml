{{- $timeout := .Values.webhook.timeoutSeconds }}
# No pod but these depends on the webhook.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "keybridge.clusterMetadata" (list . "webhook" "keybridge-webhook") }}
  annotations:
    # AKS would add to each namespaceSelector, which Helm 4's next upgrade would take for a conflict.
    admissions.enforcer/disabled: "true"
webhooks:
  # Every new pod of a namespace that has opted in.
  - name: namespaces.pods.keybridge
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: {{ $timeout }}
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: keybridge-webhook, namespace: {{ .Release.Namespace }}, path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector:
      matchLabels: {keybridge/enabled: "true"}
  # New pods with a keybridge/ annotation in any other namespace.
  - name: annotated.pods.keybridge
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: {{ $timeout }}
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: keybridge-webhook, namespace: {{ .Release.Namespace }}, path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector:
      matchExpressions:
        - {key: keybridge/enabled, operator: NotIn, values: ["true"]}
    matchConditions:
      - name: annotated
        expression: "object.metadata.?annotations.orValue({}).exists(k, k.lowerAscii().startsWith('keybridge/'))"
  # Updates that add, change or remove such an annotation, and no others.
  - name: changes.pods.keybridge
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: {{ $timeout }}
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: keybridge-webhook, namespace: {{ .Release.Namespace }}, path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    matchConditions:
      - name: changed
        expression: >-
          object.metadata.?annotations.orValue({}).exists(k, k.lowerAscii().startsWith('keybridge/') &&
            !(k in oldObject.metadata.?annotations.orValue({}) && object.metadata.annotations[k] == oldObject.metadata.annotations[k])) ||
          oldObject.metadata.?annotations.orValue({}).exists(k, k.lowerAscii().startsWith('keybridge/') &&
            !(k in object.metadata.?annotations.orValue({}) && object.metadata.annotations[k] == oldObject.metadata.annotations[k]))
  # kubectl debug on a pod that has a tunnel, which the guard shows where the node forces one.
  - name: debug.pods.keybridge
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: {{ $timeout }}
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: keybridge-webhook, namespace: {{ .Release.Namespace }}, path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE]}
    matchConditions:
      - name: tunnelled
        expression: >-
          'keybridge/secret' in oldObject.metadata.?annotations.orValue({}) ||
          oldObject.spec.?initContainers.orValue([]).exists(c, c.name == 'keybridge-guard')
