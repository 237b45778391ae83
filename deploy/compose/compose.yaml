# With gluetun, this took a privileged service with the key in it, and network_mode: service:gluetun.
# Here the key is /etc/keybridge/secrets/default/vpn.conf on the node, and no container can read it.
services:
  # Give each service that needs a tunnel these lines. Those with one file share it. Do not use network_mode: service:app,
  # which leaves a service without a network whenever app restarts.
  app:
    image: busybox
    command: [httpd, -f, -p, "8080", -h, /var/www]
    init: true
    # With this line, the service is refused if its annotation is lost, as it is under Compose before 2.26.
    runtime: keybridge
    annotations:
      keybridge/secret: vpn
      # With this line, docker compose up fails if the server does not answer, and says why.
      keybridge/wait: 10s
    # The ports move from gluetun's service to this one.
    ports: ["${PORT:-8080}:8080"]
    restart: always

  # This one has no tunnel. It reaches app by name, and app reaches it.
  plain:
    image: busybox
    command: [httpd, -f, -p, "8080", -h, /var/www]
    init: true
    restart: always
