#!/bin/bash
# The first process of the cluster's node, a virtual machine. See cluster_test.go.
# The kernel's command line sets NODE to 1, or to 2 for a tainted node, whose pods cannot reach those of the first.
export PATH=/opt/bin:/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /run
mkdir -p /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
mount --make-rshared /

# A switch between processes costs the emulator its caches, so each process gets a longer turn.
mount -t debugfs debugfs /sys/kernel/debug
echo 60000000 >/sys/kernel/debug/sched/latency_ns
echo 15000000 >/sys/kernel/debug/sched/min_granularity_ns
echo NO_WAKEUP_PREEMPTION >/sys/kernel/debug/sched/features

echo /opt/bin/modprobe >/proc/sys/kernel/modprobe
modprobe -a overlay br_netfilter tun
address=192.168.50.$((NODE + 1))
hostname "node-$NODE"
ip link set lo up
ip address add "$address/24" dev eth0
ip link set eth0 up
ip route add default via 192.168.50.1
echo 1 >/proc/sys/net/ipv4/ip_forward

# The test's way in. The machine's only link ends in the lab.
busybox nc -ll -p 2323 -e /bin/bash &

supervise() {
	while true; do
		"$@" >>"/var/log/$1.log" 2>&1
		sleep 1
	done &
}

supervise containerd
until ctr version >/dev/null 2>&1; do sleep 1; done
kubelet=(kubelet --config /share/kubelet.yaml --kubeconfig /share/kubeconfig --node-ip "$address" --housekeeping-interval 60s)
if [ "$NODE" = 2 ]; then
	kubelet+=(--register-with-taints gateway:NoSchedule)
fi
supervise "${kubelet[@]}"
supervise kube-proxy --kubeconfig /share/kubeconfig --cluster-cidr 10.244.0.0/16 --proxy-mode iptables --conntrack-max-per-core 0
while true; do wait; done
