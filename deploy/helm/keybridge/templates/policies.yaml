# What the DaemonSet's pod on one node may write. Its token names that node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "keybridge.clusterMetadata" (list . "node" "keybridge-agent") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status, nodes], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:keybridge-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra['authentication.kubernetes.io/node-name'][0].orValue('')
    - name: kind
      expression: request.resource.resource
  validations:
    - message: keybridge's agent may write only on its own node, and on the pods there
      expression: >-
        variables.node != '' && variables.node == (variables.kind == 'pods' ? oldObject.spec.?nodeName.orValue('') :
          variables.kind == 'nodes' ? oldObject.metadata.name : object.?source.?host.orValue(''))
    - message: keybridge's agent may delete only a pod that the guard holds back
      expression: >-
        request.operation != 'DELETE' || oldObject.status.phase == 'Pending' &&
          oldObject.spec.?initContainers.orValue([]).exists(c, c.name == 'keybridge-guard')
    - message: keybridge's agent may change only the condition keybridge/tunnel of a pod
      expression: >-
        variables.kind != 'pods' || request.operation != 'UPDATE' ||
          object.status.all(k, k == 'conditions' || k in oldObject.status && object.status[k] == oldObject.status[k]) &&
          oldObject.status.all(k, k in object.status) &&
          object.status.?conditions.orValue([]).filter(c, c.type != 'keybridge/tunnel') ==
          oldObject.status.?conditions.orValue([]).filter(c, c.type != 'keybridge/tunnel')
    - message: keybridge's agent may only remove the taints of keybridge from a node
      expression: >-
        variables.kind != 'nodes' ||
          object.spec.all(k, k == 'taints' || k in oldObject.spec && object.spec[k] == oldObject.spec[k]) &&
          oldObject.spec.all(k, k == 'taints' || k in object.spec) &&
          object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(t,
            !(t.key in ['keybridge/not-ready', 'startup-taint.cluster-autoscaler.kubernetes.io/keybridge']))
    - message: keybridge's agent may change no metadata
      expression: >-
        request.operation != 'UPDATE' || ['labels', 'annotations', 'finalizers', 'ownerReferences'].all(k,
          (k in object.metadata) == (k in oldObject.metadata) && (!(k in object.metadata) || object.metadata[k] == oldObject.metadata[k]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "keybridge.clusterMetadata" (list . "node" "keybridge-agent") }}
spec:
  policyName: keybridge-agent
  validationActions: [Deny]
---
# A pod that asks for a tunnel in a way that nothing reads would run in clear.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "keybridge.clusterMetadata" (list . "webhook" "keybridge-misplaced-secret") }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: without-a-tunnel
      expression: "!('keybridge/secret' in object.metadata.?annotations.orValue({}))"
  validations:
    - message: keybridge reads only the annotation keybridge/secret, so this pod would run in clear; correct the key
      expression: "!object.metadata.?annotations.orValue({}).exists(k, k.matches('(?i)(^|[.])key-?bridge[^/]*[/._-]secret(-?name)?$'))"
    - message: keybridge/secret is an annotation and not a label, so this pod would run in clear; move it
      expression: "!object.metadata.?labels.orValue({}).exists(k, k.matches('(?i)(^|[.])key-?bridge[^/]*[/._-]secret(-?name)?$'))"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "keybridge.clusterMetadata" (list . "webhook" "keybridge-misplaced-secret") }}
spec:
  policyName: keybridge-misplaced-secret
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "keybridge.clusterMetadata" (list . "webhook" "keybridge-unread-account") }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [serviceaccounts], operations: [CREATE, UPDATE]}
  validations:
    - message: the pods of this service account will run in clear; label the namespace keybridge/enabled=true
      expression: >-
        !('keybridge/secret' in object.metadata.?annotations.orValue({})) ||
          namespaceObject.metadata.?labels['keybridge/enabled'].orValue('') == 'true'
    - message: the pods of this service account will run in clear; keybridge reads only the annotation keybridge/secret
      expression: >-
        'keybridge/secret' in object.metadata.?annotations.orValue({}) ||
          ![object.metadata.?annotations.orValue({}), object.metadata.?labels.orValue({})].exists(m,
            m.exists(k, k.matches('(?i)(^|[.])key-?bridge[^/]*[/._-]secret(-?name)?$')))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "keybridge.clusterMetadata" (list . "webhook" "keybridge-unread-account") }}
spec:
  policyName: keybridge-unread-account
  validationActions: [Warn]
