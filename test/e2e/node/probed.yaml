# A tunnelled pod with a probe and the readiness gate, in a restricted namespace.
apiVersion: v1
kind: Pod
metadata:
  name: probed
  annotations: {keybridge/secret: servers, keybridge/readiness: "true"}
spec:
  terminationGracePeriodSeconds: 0
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: main
      image: busybox
      imagePullPolicy: Never
      command: [sh, -c, "httpd -p 8080; while true; do nc -w 1 203.0.113.10 7 </dev/null >/dev/null 2>&1; sleep 1; done"]
      readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 3, timeoutSeconds: 5}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
