# A torrent client with the provider's forwarded port, and two more services. All three use one key,
# /etc/keybridge/secrets/default/vpn.conf. Set PASSWORD for Transmission's web page, where the user is admin.
x-service: &service
  restart: always
  runtime: keybridge

x-tunnel: &tunnel
  keybridge/secret: vpn
  keybridge/wait: 10s

services:
  transmission:
    <<: *service
    image: linuxserver/transmission
    annotations:
      <<: *tunnel
      keybridge/forward: natpmp
      # This runs in the container for each new port. Compose turns $$ into $.
      keybridge/on-port: TR_AUTH="$$USER:$$PASS" transmission-remote --authenv --port "$$KEYBRIDGE_PORT"
    environment:
      USER: admin
      PASS: ${PASSWORD:?set PASSWORD}
    ports: ["9091:9091"]
    volumes: ["transmission:/config", "downloads:/downloads"]

  # These reach the client as transmission:9091, and the Internet through the tunnel.
  prowlarr:
    <<: *service
    image: linuxserver/prowlarr
    annotations: *tunnel
    ports: ["127.0.0.1:9696:9696"]
    volumes: ["prowlarr:/config"]

  sonarr:
    <<: *service
    image: linuxserver/sonarr
    annotations: *tunnel
    ports: ["127.0.0.1:8989:8989"]
    volumes: ["sonarr:/config", "downloads:/downloads"]

volumes:
  transmission:
  prowlarr:
  sonarr:
  downloads:
