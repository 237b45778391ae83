#!/usr/bin/env bash
# Makes the node's disk and initramfs in the current folder. The node gets this machine's /usr, read-only,
# and the images in the folder images.
# Arguments: the folder of scripts/install-e2e.sh's programs, and that of the reference plugins.
set -euo pipefail
e2e=$1 plugins=$2

mkdir -p root/{usr,proc,sys,dev,run,tmp,share,kernel,var/log,var/lib,opt/bin,opt/cni/bin,etc/cni/net.d,etc/containerd}
for name in bin sbin lib lib64; do ln -s "usr/$name" "root/$name"; done
ln -s /run root/var/run
ln -s /proc/mounts root/etc/mtab
cp -a /etc/{alternatives,protocols,services,ld.so.cache} root/etc/
echo 'root:x:0:0::/:/bin/sh' >root/etc/passwd
echo 'root:x:0:' >root/etc/group
echo '127.0.0.1 localhost' >root/etc/hosts
echo 'nameserver 192.168.50.1' >root/etc/resolv.conf
printf '%032d\n' 1 >root/etc/machine-id

cp "$plugins"/{bridge,host-local,loopback,portmap} root/opt/cni/bin/
cp "$e2e"/bin/{kubelet,kube-proxy} /usr/sbin/runc root/opt/bin/
for name in containerd containerd-shim-runc-v2 ctr; do cp "$(command -v $name)" root/opt/bin/; done
printf '#!/bin/sh\nexec /usr/sbin/modprobe -d /kernel "$@"\n' >root/opt/bin/modprobe
chmod +x root/opt/bin/modprobe
cat >root/etc/cni/net.d/10-main.conflist <<'END'
{"cniVersion": "1.0.0", "name": "main", "plugins": [
  {"type": "bridge", "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "dataDir": "/run/cni/networks", "subnet": "10.244.0.0/24"}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
END
cat >root/etc/containerd/config.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/busybox:latest"
disable_apparmor = true
END

# The images are unpacked here, since an emulated machine would take minutes for that.
cat >containerd.toml <<END
version = 2
root = "$PWD/root/var/lib/containerd"
state = "$PWD/state"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.grpc.v1.cri"]
[grpc]
address = "$PWD/socket"
END
containerd --config containerd.toml --log-level error &
daemon=$!
timeout 60 sh -c 'until [ -S socket ]; do sleep 0.1; done'
# ctr 2 needs this flag to unpack an image itself, and ctr 1 does not know it.
direct=$(ctr images import --help | grep -o -m 1 -- '--local' || true)
for image in images/*.tar; do ctr --address "$PWD/socket" -n k8s.io images import $direct "$image"; done
kill "$daemon"
wait "$daemon"

mkfs.ext4 -q -d root disk 6G >/dev/null
rm -r root

mkdir -p boot/{bin,dev,root}
cp "$(command -v busybox)" boot/bin/
{
	printf '#!/bin/busybox sh\n/bin/busybox --install -s /bin\n'
	modprobe -d "$e2e/kernel" -S "$(ls "$e2e/kernel/lib/modules")" -a --show-depends virtio_pci virtio_blk virtio_net 9pnet_virtio 9p crc32c_generic ext4 |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
		cp "$module" boot/
		echo "insmod /${module##*/}"
	done
	cat <<'END'
mount -t devtmpfs devtmpfs /dev
mount -t ext4 -o nobarrier /dev/vda /root
for name in usr kernel share; do mount -t 9p -o trans=virtio,version=9p2000.L,ro,msize=524288,cache=loose $name /root/$name; done
mount --move /dev /root/dev
exec switch_root /root /bin/bash /share/init.sh
END
} >boot/init
chmod +x boot/init
(cd boot && find . | cpio --quiet -o -H newc) >initramfs
