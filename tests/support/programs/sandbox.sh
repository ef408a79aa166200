# The first process of a sandbox. Arguments: a folder for scratch layers, the folder to show at
# /mnt/data, "systemd" or "plain", and the folders that ordinary users must be able to reach.
set -eu
layers=$1 data=$2 kind=$3
shift 3
[ $$ = 1 ]

# Our copies of other tests' mounts would keep their daemons alive.
umount --all --lazy --internal-only --no-canonicalize --types fuse.fsmount || true

mount -t tmpfs tmpfs "$layers"
cover() {
    layer=$(mktemp -d -p "$layers")
    mkdir "$layer/upper" "$layer/work"
    mount -t overlay overlay -o "lowerdir=$1,upperdir=$layer/upper,workdir=$layer/work" "$1"
}
for folder in /etc /usr/sbin /usr/local /var /mnt; do cover $folder; done
[ -L /sbin ] || cover /sbin
for folder in "$@"; do cover "$folder"; done
mkdir -p /mnt/data /etc/systemd/system /etc/systemd/user
mount --bind "$data" /mnt/data
for folder in /run /dev /etc/systemd/system /etc/systemd/user; do
    mount -t tmpfs -o mode=755 tmpfs $folder
done
mknod -m 666 /dev/null c 1 3
mknod -m 666 /dev/zero c 1 5
mknod -m 666 /dev/random c 1 8
mknod -m 666 /dev/urandom c 1 9
mknod -m 666 /dev/fuse c 10 229
mkdir -m 1777 /dev/shm
ln -s /proc/self/fd /dev/fd
mount --bind -o ro /proc/sys /proc/sys
mount -t tmpfs tmpfs /sys/fs/cgroup
mount -o remount,bind,ro /sys

rm -f /usr/local/bin/fsmount
: >/etc/fstab
: >/etc/fuse.conf
number=61000
for name in alice bob; do
    number=$((number + 1))
    echo "$name:x:$number:$number::/mnt/home/$name:/bin/sh" >>/etc/passwd
    echo "$name:x:$number:" >>/etc/group
    install -d -o $number -g $number /mnt/home/$name
done

if [ "$kind" = plain ]; then
    echo ready
    exec sleep infinity
fi

mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /run/units /run/generators
for name in test sysinit basic local-fs remote-fs network network-online multi-user umount shutdown
do
    printf '[Unit]\nDefaultDependencies=no\n' >/run/units/$name.target
done
ln -s /lib/systemd/system-generators/systemd-fstab-generator /run/generators/
cp /lib/systemd/system/systemd-journald.socket /run/units/
cat >/run/units/systemd-journald.service <<END
[Unit]
DefaultDependencies=no
Requires=systemd-journald.socket
After=systemd-journald.socket
[Service]
Type=notify
ExecStart=/lib/systemd/systemd-journald
StandardOutput=null
END
printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n' >/etc/systemd/journald.conf
printf '[Manager]\nDefaultEnvironment="PYTHONPATH=%s"\n' "$PYTHONPATH" >/etc/systemd/system.conf
[ -s /etc/machine-id ] || systemd-id128 new >/etc/machine-id
echo ready
exec setpriv --bounding-set=-sys_boot,-sys_time,-sys_module,-audit_control,-audit_read \
    env -i container=test \
    SYSTEMD_UNIT_PATH=/run/units:/etc/systemd/system:/run/systemd/generator \
    SYSTEMD_GENERATOR_PATH=/run/generators SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none \
    /lib/systemd/systemd --system --unit=test.target >/dev/null 2>&1
