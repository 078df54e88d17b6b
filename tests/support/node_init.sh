#!/bin/bash
# PID 1 of a test node, in new mount, PID, network, UTS, IPC and cgroup namespaces.
# Arguments: the node's folder, the folder of the Kubernetes programs, its name, its number, and then
# any folders of the machine that it may read.
# Whatever the node writes stays in its folder. The kernel is shared, so its settings are read-only here.
set -euo pipefail
folder="$1" binaries="$2" name="$3" number="$4"
root="$folder/root"
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/opt/kubernetes/bin

mount --make-rprivate /
mount --bind "$root" "$root"
mount -t overlay overlay -o "lowerdir=/usr,upperdir=$folder/usr,workdir=$folder/work" "$root/usr"
mount -o bind,ro "$(dirname "$binaries")" "$root/opt/kubernetes"

for lent in "${@:5}"; do
  mkdir -p "$root$lent"
  mount -o bind,ro "$lent" "$root$lent"
done

mount -t tmpfs tmpfs "$root/run"
mount -t tmpfs -o mode=755 tmpfs "$root/dev"
for device in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0 kmsg:1:3; do
  IFS=: read -r file major minor <<<"$device"
  mknod -m 666 "$root/dev/$file" c "$major" "$minor"
done
mkdir "$root/dev/pts" "$root/dev/shm"
mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
ln -s pts/ptmx "$root/dev/ptmx"
ln -s /proc/self/fd "$root/dev/fd"

mount -t proc proc "$root/proc"
mount -o bind,ro "$root/proc/sys" "$root/proc/sys"
mount --bind /proc/sys/net "$root/proc/sys/net"
[ ! -e "$root/proc/sysrq-trigger" ] || mount --bind "$root/dev/null" "$root/proc/sysrq-trigger"
for setting in vm/overcommit_memory vm/panic_on_oom kernel/{panic,panic_on_oops,keys/root_maxkeys,keys/root_maxbytes}; do
  cat "/proc/sys/$setting" >"$root/run/${setting//\//.}"
  mount --bind "$root/run/${setting//\//.}" "$root/proc/sys/$setting"
done
cat /proc/sys/kernel/random/uuid >"$root/run/boot_id"
mount --bind "$root/run/boot_id" "$root/proc/sys/kernel/random/boot_id"

# The node sees only its own cgroups, so two nodes never meet each other's containers.
mount -t sysfs -o ro sysfs "$root/sys"
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
  mkdir "$root/sys/fs/cgroup/init"
  while read -r process; do
    [ "$process" = 0 ] || echo "$process" >"$root/sys/fs/cgroup/init/cgroup.procs"
  done <"$root/sys/fs/cgroup/cgroup.procs"
else
  mount -t tmpfs -o mode=755 tmpfs "$root/sys/fs/cgroup"
  while read -r _ point type options _; do
    if [[ "$type" = cgroup* && "$point" = /sys/fs/cgroup/* ]]; then
      mkdir "$root$point"
      mount -t "$type" -o "$options" "$type" "$root$point"
    fi
  done </proc/mounts
fi

hostname "$name"
cd "$root"
pivot_root . old
umount -l /old
mount --make-rshared /

until ip link show eth0 &>/dev/null; do sleep 0.02; done
ip link set lo up
ip address add "10.99.$number.2/24" dev eth0
ip link set eth0 up
ip route add default via "10.99.$number.1"
echo 1 >/proc/sys/net/ipv4/ip_forward

containerd &>>/var/log/containerd.log &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.05; done
for image in /var/images/*.tar; do ctr --namespace k8s.io images import "$image"; done
while true; do
  kubelet --config=/etc/kubelet.json --kubeconfig=/etc/kubeconfig --node-ip="10.99.$number.2" &>>/var/log/kubelet.log || true
  sleep 0.2
done
