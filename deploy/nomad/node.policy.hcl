# What a node's token needs to identify allocations.

# To learn the node's own id.
agent {
  policy = "read"
}

# Name the namespaces instead of "*" to keep the others off keybridge's networks.
namespace "*" {
  capabilities = ["read-job"]
}
