# For the kubernetes login: each pod reads only below its own namespace and service account.
# Put in the login method's accessor, as docs/kubernetes.md shows.
path "secret/data/keybridge/{{identity.entity.aliases.ACCESSOR.metadata.service_account_namespace}}/{{identity.entity.aliases.ACCESSOR.metadata.service_account_name}}/*" {
  capabilities = ["read"]
}
