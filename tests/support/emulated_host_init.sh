#!/bin/busybox sh
# Builds the emulated host's root from the shared /folders and a new /etc, and has systemd run /script.
set -e
/bin/busybox mkdir -p /proc /dev /share /new
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
modprobe -qa $(cat /modules) || true # Some kernels have one built in.
chown 0:104 /dev/kvm /dev/vhost-vsock
chmod 660 /dev/kvm /dev/vhost-vsock
ip link set lo up

mount -t virtiofs root /share
mount -t tmpfs -o mode=755 root /new
cd /new
mkdir -p dev proc sys run var/tmp etc/systemd/system/user@.service.d home/tester
mkdir -m 1777 tmp
chown 1000:1000 home/tester
for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
while read -r folder; do
    mkdir -p "./$folder"
    mount -o bind "/share/$folder" "./$folder"
done </folders

cp /share/ld.so.cache /script etc
ln -s ../usr/lib/os-release etc/os-release
echo 0123456789abcdef0123456789abcdef >etc/machine-id
printf '%s\n' root:x:0:0::/root:/bin/sh messagebus:x:100:100::/:/bin/false \
    tester:x:1000:1000::/home/tester:/bin/sh >etc/passwd
printf '%s\n' root:x:0: messagebus:x:100: kvm:x:104:tester tester:x:1000: >etc/group

# Of all that a distribution starts at boot, only what the script's unit asks for.
for folder in usr/lib/systemd/*-generators usr/lib/systemd/*/*.target.wants; do
    mount -t tmpfs none "$folder"
done
cat >etc/systemd/system/user@.service.d/no-login.conf <<UNIT
[Unit]
Wants=systemd-logind.service
[Service]
PAMName=
Environment=XDG_RUNTIME_DIR=/run/user/%i
UNIT
mkdir -p etc/systemd/user/default.target.wants
ln -s /usr/lib/systemd/user/dbus.socket etc/systemd/user/default.target.wants
cat >etc/systemd/system/script.service <<UNIT
[Unit]
Wants=dbus.service user@1000.service
After=dbus.service user@1000.service
SuccessAction=reboot-immediate
FailureAction=reboot-immediate
[Service]
Type=oneshot
ExecStart=/bin/sh /etc/script
StandardOutput=tty
TTYPath=/dev/console
UNIT
mount -o move /dev dev
exec switch_root /new /usr/lib/systemd/systemd --unit=script.service --log-target=console --log-level=err --show-status=no
