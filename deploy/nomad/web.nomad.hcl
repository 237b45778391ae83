# Three replicas, each behind a tunnel of its own. They read the secrets vpn-0 to vpn-2.
job "web" {
  group "web" {
    count = 3

    network {
      mode = "cni/keybridge"

      cni {
        args = {
          KEYBRIDGE_SECRET = "vpn-{index}"
          KEYBRIDGE_STATUS = "9763"

          # The node's Consul agent answers its own names, and the other jobs are reached around the tunnel.
          KEYBRIDGE_ZONES  = "consul@10.59.0.1:8600"
          KEYBRIDGE_BYPASS = "10.59.0.0/16"
        }
      }

      port "http" {
        to = 8080
      }

      port "tunnel" {
        to = 9763
      }
    }

    service {
      name         = "web"
      provider     = "nomad"
      port         = "http"
      address_mode = "alloc"

      # The node's agent answers this, in the allocation's namespace.
      check {
        name         = "the tunnel answers"
        type         = "http"
        port         = "tunnel"
        address_mode = "alloc"
        path         = "/healthz"
        interval     = "5s"
        timeout      = "3s"
      }
    }

    # A plugin that is never called cannot fail closed. This fails the allocation before
    # the server starts, if a mistake has put it on a network without the tunnel, or if
    # the tunnel's server does not answer.
    task "guard" {
      driver = "exec"

      lifecycle {
        hook = "prestart"
      }

      config {
        command = "keybridgectl"
        args    = ["guard", "--wait", "30s"]
      }

      resources {
        cpu    = 20
        memory = 64
      }
    }

    task "server" {
      driver = "exec"

      config {
        command  = "busybox"
        args     = ["httpd", "-f", "-p", "8080", "-h", "local"]
        cap_drop = ["net_raw"]
      }

      resources {
        cpu    = 20
        memory = 64
      }
    }
  }
}
