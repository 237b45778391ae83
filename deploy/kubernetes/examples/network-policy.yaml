# The pods of ticket.yaml may reach their gateway and the cluster's resolver, and nothing else around the tunnel.
# A NetworkPolicy sees only the tunnel's datagrams. Where the pods may go inside it is up to the profile's destinations.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: billing
spec:
  podSelector:
    matchLabels: {app: billing}
  policyTypes: [Egress]
  egress:
    # The endpoint, or each of a provider's. The node enrols, so the pod needs no TCP.
    - to:
        - ipBlock: {cidr: 203.0.113.9/32}
      ports:
        - {protocol: UDP, port: 51820}
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
