# Each machine's shell sources this file, in a mount namespace of its own. $SITE is a folder with a
# subfolder for each machine, $MACHINE is this one's name, and $ROOT is the checkout.
# shellcheck shell=bash

set -e
unset STATE_DIRECTORY
home=$SITE/$MACHINE
PATH=$home/bin:$PROGRAMS:$PATH:/usr/sbin:/sbin
mkdir -p "$home"/{bin,root,upper,work}
cd "$home/root"

# The guest's writes vanish by themselves. On the host, these mounts keep them off the real folders.
if [[ -z ${LAB_IP:-} ]]; then
	mount -t overlay -o "lowerdir=/etc,upperdir=$home/upper,workdir=$home/work" overlay /etc
	mount -t tmpfs tmpfs /var/lib
	[[ ! -e /dev/kvm ]] || mount --bind /dev/null /dev/kvm # QEMU then emulates, on any machine.
fi
for folder in /etc/goiser /etc/wireguard /var/lib/goiser /dev/disk /mnt /run /srv; do
	mkdir -p "$folder" "$home$folder"
	mount --bind "$home$folder" "$folder"
done
ip link set lo up

# The next three functions stand in for programs that need sshd, systemd or a package.

scp() {
	local to=${*: -1}
	cp "${@:1:$#-1}" "$SITE/${to%%:*}${to#*:}"
}

# systemctl runs the command of the packaged unit, and returns once the server answers.
systemctl() {
	case $* in
	"enable --now iser-target" | "start iser-target") ;;
	"restart iser-target") systemctl stop iser-target ;;
	"stop iser-target") kill "$service"; wait "$service"; return ;;
	*) return 1 ;;
	esac
	$(sed -n 's#^ExecStart=/usr/bin/##p' "$ROOT/packaging/iser-target.service") &>>"$home/service.log" &
	service=$!
	await_server
}

# apt-get puts new copies of the programs first on the PATH.
apt-get() {
	[[ $* == "install ./goiser.deb" ]]
	cp "$PROGRAMS"/iser-{target,init} "$home/bin"
	hash -r
}

# await_server waits until the server that was just started in the background answers.
await_server() {
	until iser-target session list &>/dev/null; do
		kill -0 $!
		sleep 0.1
	done
}

# await_health HEALTH waits until the server says that of the disk data1.
await_health() {
	until iser-target disk list | grep "^data1 .* $1"; do sleep 0.5; done
}

# start_load writes to /mnt/data1 and reads that back, for at most 3,000 rounds. It ends at the first error.
start_load() {
	: >"$home/rounds"
	(
		for _ in {1..3000}; do
			[[ ! -e $home/stop ]] || exit 0
			head -c 64k /dev/urandom >"$home/written"
			dd if="$home/written" of=/mnt/data1/load bs=64k oflag=direct conv=fsync,notrunc status=none
			dd if=/mnt/data1/load bs=64k iflag=direct status=none | cmp - "$home/written"
			echo >>"$home/rounds"
			sleep 0.05
		done
	) &>"$home/load.log" &
	load=$!
	await_load
}

# await_load waits for a whole round of the load to begin and end.
await_load() {
	local goal=$(($(wc -l <"$home/rounds") + 2))
	while (($(wc -l <"$home/rounds") < goal)); do
		kill -0 "$load" || { cat "$home/load.log"; return 1; }
		sleep 0.1
	done
}

stop_load() {
	await_load
	touch "$home/stop"
	wait "$load"
}

# Loop and ublk devices belong to no namespace, so they would outlive the machine.
shut_down() {
	set +e
	touch "$home/stop"
	for file in "$home"/root/*.pid; do [[ ! -e $file ]] || kill "$(<"$file")"; done
	for folder in /mnt/*; do umount "$folder" || umount --lazy "$folder"; done
	for link in /dev/disk/by-id/goiser-*; do [[ ! -L $link ]] || iser-init detach --force "$link"; done
	for job in $(jobs -p); do kill "$job"; done
} &>/dev/null
trap shut_down EXIT
