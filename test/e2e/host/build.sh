#!/usr/bin/env bash
# Makes the disk, kernel and initrd of a Debian 13 machine in the folder that is named. No program of it starts here.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
cd "$1"

system=(linux-image-cloud-amd64 systemd-sysv udev dbus systemd-resolved libnss-resolve sudo procps iproute2 curl busybox-static conntrack make)
firewalls=(nftables iptables ufw firewalld)
engines=(containernetworking-plugins docker.io docker-cli docker-compose podman crun netavark aardvark-dns catatonit
	passt uidmap libpam-systemd dbus-user-session)
packages=$(IFS=, && echo "${system[*]},${firewalls[*]},${engines[*]}")
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)

# While the packages are configured, systemctl is not where their scripts look for it.
unshare --mount --pid --uts --fork --mount-proc mmdebstrap --quiet --mode=root --variant=apt --include="$packages" \
	--keyring=/usr/share/keyrings/debian-archive-keyring.gpg --dpkgopt=force-unsafe-io \
	--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
	--essential-hook='chroot "$1" dpkg-divert --quiet --local --rename --add /usr/bin/systemctl' \
	--customize-hook='chroot "$1" dpkg-divert --quiet --local --rename --remove /usr/bin/systemctl' \
	--customize-hook='chroot "$1" useradd --create-home tester' \
	trixie root "$mirror"

echo host >root/etc/hostname
echo '127.0.0.1 localhost host' >root/etc/hosts
printf '%032d\n' 2 >root/etc/machine-id
printf '/dev/vda / ext4 defaults 0 0\n/dev/vdb /mnt ext4 ro 0 0\n' >root/etc/fstab
echo 'tester ALL=(ALL) NOPASSWD: ALL' >root/etc/sudoers.d/operator
ln -sf ../run/systemd/resolve/stub-resolv.conf root/etc/resolv.conf
cat >root/etc/systemd/network/lan.network <<'END'
[Match]
Name=en*

[Network]
Address=192.168.77.2/24
Gateway=192.168.77.1
DNS=192.168.77.1
LinkLocalAddressing=no
IPv6AcceptRA=no
END

units=root/etc/systemd/system
install -m 755 "$here/shell.sh" root/usr/local/sbin/serial-shell
install -m 644 "$here/shell@.service" "$units/"
enable() {
	mkdir -p "$units/$1.wants"
	ln -sf "$2" "$units/$1.wants/${3:-${2##*/}}"
}
# The test starts firewalld and podman's services as a user would. Timers would only take the emulator's time.
find "$units" -type l \( -iname '*firewalld*' -o -name 'podman*' -o -name 'netavark*' -o -name '*.timer' \) -delete
enable multi-user.target /usr/lib/systemd/system/systemd-networkd.service
enable network-online.target /usr/lib/systemd/system/systemd-networkd-wait-online.service
for port in test debug; do enable multi-user.target /etc/systemd/system/shell@.service "shell@$port.service"; done

cp root/boot/vmlinuz-* vmlinuz
cp root/boot/initrd.img-* initrd
mkfs.ext4 -q -d root disk 5G >/dev/null
rm -r --one-file-system root
