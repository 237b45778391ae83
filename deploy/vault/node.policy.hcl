# What a node needs of a KV v2 engine at secret/. For KV v1, leave out "data/".
path "secret/data/keybridge/*" {
  capabilities = ["read"]
}

# So that each login can be ended, also for a role without the default policy.
path "auth/token/revoke-self" {
  capabilities = ["update"]
}
