# With gluetun, this took a privileged service with the key in it, and network_mode: service:gluetun.
# Here the key is /etc/keybridge/secrets/default/vpn.conf on the node, and no container can read it.
services:
  app:
    image: busybox
    command: [httpd, -f, -p, "8080"]
    runtime: keybridge
    annotations:
      keybridge/secret: vpn
    # Docker then asks from inside the container, where the tunnel's DNS server answers in this address's place.
    dns: [192.0.2.53]
    # The ports move from gluetun's service to this one.
    ports: ["8080:8080"]
    restart: unless-stopped

  # This one shares app's tunnel.
  helper:
    image: busybox
    command: [sleep, infinity]
    runtime: keybridge
    network_mode: service:app

  # This one has no tunnel. It reaches app by name, and app reaches it.
  plain:
    image: busybox
    command: [httpd, -f, -p, "8080"]
