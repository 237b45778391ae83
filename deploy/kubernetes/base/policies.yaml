# What the DaemonSet's pod on one node may write. Its token names that node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keybridge-agent
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status, nodes], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:keybridge-system:keybridge-agent'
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
# Whoever asks for a tunnel in a way that nothing reads would run in clear. The API server itself refuses that,
# so these objects do not depend on the webhook.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keybridge-misplaced-secret
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [serviceaccounts, namespaces], operations: [CREATE, UPDATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE]}
  variables:
    - name: kind
      expression: request.resource.resource
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    - name: labels
      expression: object.metadata.?labels.orValue({})
    # An update is judged only by the keys that it sets, so that an object from before keybridge can still be changed and deleted.
    - name: newAnnotations
      expression: >-
        variables.annotations.filter(k, oldObject == null || oldObject.metadata.?annotations[k] != optional.of(variables.annotations[k]))
    - name: newLabels
      expression: >-
        variables.labels.filter(k, oldObject == null || oldObject.metadata.?labels[k] != optional.of(variables.labels[k]))
    - name: secretKeys
      expression: >-
        (variables.newAnnotations + variables.newLabels).filter(k, k.matches('(?i)(^|[.])(.?k?eybridge|ekybridge|k.?e?ybridge|kyebridge|ke.?y?bridge|kebyridge|key.?b?ridge|keyrbidge|keyb.?r?idge|keybirdge|keybr.?i?dge|keybrdige|keybri.?d?ge|keybrigde|keybrid.?g?e|keybrideg|keybridg.?e?|keybridge.)([^/]*[/._-])?(.?s?ecret|escret|s.?e?cret|sceret|se.?c?ret|sercet|sec.?r?et|secert|secr.?e?t|secrte|secre.?t?|secret.)(-?name)?$'))
    - name: enabledKeys
      expression: >-
        (variables.newAnnotations + variables.newLabels).filter(k, k.matches('(?i)(^|[.])(.?k?eybridge|ekybridge|k.?e?ybridge|kyebridge|ke.?y?bridge|kebyridge|key.?b?ridge|keyrbidge|keyb.?r?idge|keybirdge|keybr.?i?dge|keybrdige|keybri.?d?ge|keybrigde|keybrid.?g?e|keybrideg|keybridg.?e?|keybridge.)([^/]*[/._-])?(.?e?nabled|neabled|e.?n?abled|eanbled|en.?a?bled|enbaled|ena.?b?led|enalbed|enab.?l?ed|enabeld|enabl.?e?d|enablde|enable.?d?|enabled.)(-?name)?$'))
    - name: isController
      expression: request.resource.group != ''
    # These are the annotations that keybridge will read.
    - name: read
      expression: >-
        variables.kind == 'cronjobs' ? dyn(object).spec.jobTemplate.spec.template.?metadata.?annotations.orValue({}) :
          variables.isController ? dyn(object).spec.template.?metadata.?annotations.orValue({}) : variables.annotations
    - name: isMisplaced
      expression: size(variables.secretKeys) > 0 && !('keybridge/secret' in variables.read)
  validations:
    - message: keybridge reads keybridge/secret on pods and service accounts, not on a namespace, so its pods would run in clear; move it
      expression: variables.kind != 'namespaces' || size(variables.secretKeys) == 0
    - message: keybridge/secret belongs in the annotations of the pod template, so these pods would run in clear; move it
      expression: "!(variables.isMisplaced && variables.isController)"
    - message: keybridge/secret is an annotation and not a label, so the pod would run in clear; move it
      expression: "!(variables.isMisplaced && variables.secretKeys.exists(k, k in variables.labels))"
    - message: keybridge reads only the annotation keybridge/secret, so the pod would run in clear; correct the key
      expression: "!variables.isMisplaced"
    - message: the pods of this service account would run in clear; first label the namespace keybridge/enabled=true
      expression: >-
        variables.kind != 'serviceaccounts' || !('keybridge/secret' in variables.newAnnotations) ||
          namespaceObject.metadata.?labels['keybridge/enabled'].orValue('') == 'true'
    - message: keybridge reads only the label keybridge/enabled, as true or false, so this namespace's pods would run in clear; correct it
      expression: >-
        variables.kind != 'namespaces' || size(variables.enabledKeys) == 0 ||
          variables.labels[?'keybridge/enabled'].orValue('') in ['true', 'false']
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keybridge-agent
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
spec:
  policyName: keybridge-agent
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keybridge-misplaced-secret
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
spec:
  policyName: keybridge-misplaced-secret
  validationActions: [Deny]
