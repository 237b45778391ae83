# Three replicas, each behind a tunnel of its own. They read the secrets vpn-0 to vpn-2.
job "web" {
  group "web" {
    count = 3

    network {
      mode = "cni/keybridge"

      cni {
        args = {
          KEYBRIDGE_SECRET = "vpn-{index}"
        }
      }

      port "http" {
        to = 8080
      }
    }

    service {
      name         = "web"
      provider     = "nomad"
      port         = "http"
      address_mode = "alloc"
    }

    # A plugin that is never called cannot fail closed. This fails the allocation before
    # the server starts, if a mistake has put it on a network without the tunnel.
    task "guard" {
      driver = "exec"

      lifecycle {
        hook = "prestart"
      }

      config {
        command = "keybridgectl"
        args    = ["guard"]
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
