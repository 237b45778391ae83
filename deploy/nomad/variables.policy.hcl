# What a node's token needs beside node.policy.hcl when secrets are Nomad Variables.
namespace "*" {
  variables {
    path "keybridge/*" {
      capabilities = ["read"]
    }
  }
}
