# The context is bin/, after make build.
FROM scratch
COPY keybridge keybridgectl keybridge-webhook keybridge-gateway /
ENTRYPOINT ["/keybridgectl"]
