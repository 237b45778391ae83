# The smallest job behind a tunnel. It reads the secret vpn, which is the Variable keybridge/hello/vpn.
job "hello" {
  group "hello" {
    network {
      mode = "cni/keybridge"

      cni {
        args = {
          KEYBRIDGE_SECRET = "vpn"
        }
      }
    }

    task "sleep" {
      driver = "exec"

      config {
        command = "busybox"
        args    = ["sleep", "1000000"]
      }

      resources {
        cpu    = 20
        memory = 64
      }
    }
  }
}
