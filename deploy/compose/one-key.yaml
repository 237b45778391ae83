# Five services on one provider's file, /etc/keybridge/secrets/default/vpn.conf. The provider sees one device.
# Each service has its own ports, names and kill switch, and any of them can restart without the others noticing.
x-tunnelled: &tunnelled
  image: busybox
  command: [httpd, -f, -p, "8080", -h, /var/www]
  init: true
  restart: always
  runtime: keybridge
  annotations:
    keybridge/secret: vpn
    # With this line, docker compose up fails if the server does not answer, and says why.
    keybridge/wait: 10s

services:
  one:
    <<: *tunnelled
    ports: ["${PORTS:-818}1:8080"]
  two:
    <<: *tunnelled
    ports: ["${PORTS:-818}2:8080"]
  three:
    <<: *tunnelled
    ports: ["${PORTS:-818}3:8080"]
  four:
    <<: *tunnelled
    ports: ["${PORTS:-818}4:8080"]
  five:
    <<: *tunnelled
    ports: ["${PORTS:-818}5:8080"]
