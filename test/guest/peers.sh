# Source this inside the guest to start other people's iSER implementations.
# shellcheck shell=bash

# lio_target IQN FILE PORT [LUN]: the kernel's target (LIO + ib_isert), one LUN (0), no authentication.
lio_target() {
	local iqn=$1 file=$2 port=$3 lun=${4:-0} root=/sys/kernel/config/target
	local disk=$root/core/fileio_$port/disk tpg=$root/iscsi/$iqn/tpgt_1
	modprobe -a target_core_file iscsi_target_mod ib_isert
	mkdir -p /var/target/pr /etc/target/pr "$disk" "$tpg/lun/lun_$lun" "$tpg/np"
	if [[ $LAB_RDMA == siw ]]; then
		# iWARP needs the TCP port itself, so park LIO's TCP listener in an empty namespace.
		unshare -n sh -c "echo 1 >/proc/sys/net/ipv4/ip_nonlocal_bind; mkdir '$tpg/np/$LAB_IP:$port'"
	else
		mkdir "$tpg/np/$LAB_IP:$port"
	fi
	echo "fd_dev_name=$file,fd_dev_size=$(stat -c %s "$file"),fd_buffered_io=1" >"$disk/control"
	echo 1 >"$disk/enable"
	echo "lab-$port" >"$disk/wwn/vpd_unit_serial"
	echo 1 >"$disk/attrib/emulate_tpu"
	echo 1 >"$disk/attrib/emulate_tpws"
	ln -s "$disk" "$tpg/lun/lun_$lun/disk"
	echo 1 >"$tpg/np/$LAB_IP:$port/iser"
	echo 0 >"$tpg/attrib/authentication"
	echo 1 >"$tpg/attrib/generate_node_acls"
	echo 0 >"$tpg/attrib/demo_mode_write_protect"
	echo 1 >"$tpg/enable"
}

# tgt_target IQN FILE [INITIATOR...]: tgt's iSER driver, one LUN 1, no authentication. tgt
# 1.0.85 rejects its own port option (so: 3260) and admits only initiators listed by name.
tgt_target() {
	local iqn=$1 file=$2 initiator
	shift 2
	tgtd -f --iser pool_sz_mb=128 --iscsi portal=127.0.0.1:3299 >/run/tgtd.log 2>&1 &
	echo $! >/run/tgtd.pid
	for _ in $(seq 50); do tgtadm --op show --mode sys >/dev/null 2>&1 && break; sleep 0.2; done
	tgtadm --lld iser --op new --mode target --tid 1 -T "$iqn"
	tgtadm --lld iser --op new --mode logicalunit --tid 1 --lun 1 -b "$file"
	tgtadm --lld iser --op bind --mode target --tid 1 -I ALL
	for initiator in iqn.2026-01.test.lab:kernel "$@"; do
		tgtadm --lld iser --op bind --mode target --tid 1 -Q "$initiator"
	done
}

# tgt_stop: end that tgtd, which holds port 3260 and the RDMA device.
tgt_stop() {
	local pid
	pid=$(</run/tgtd.pid)
	kill -9 "$pid"
	while [[ -e /proc/$pid/fd/0 ]]; do sleep 0.1; done
}

# libiscsi_1_20 PROGRAM [ARG...]: run one of libiscsi's programs from Debian 13, on that C library.
libiscsi_1_20() {
	local libraries=$LAB_LIBISCSI/usr/lib/x86_64-linux-gnu
	"$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$LAB_LIBISCSI/usr/bin/$1" "${@:2}"
}

start_iscsid() {
	[[ ! -e /run/iscsid.started ]] || return 0
	modprobe -a ib_iser iscsi_tcp sd_mod sg crc32c_generic
	echo InitiatorName=iqn.2026-01.test.lab:kernel >/etc/iscsi/initiatorname.iscsi
	iscsid >/dev/null 2>&1 && touch /run/iscsid.started
}

# kernel_discover PORT: list a portal's targets with open-iscsi, over iSER.
kernel_discover() {
	start_iscsid
	iscsiadm -m discovery -t sendtargets -I iser -p "$LAB_IP:$1" -o nonpersistent
}

# kernel_login IQN PORT [iser|tcp [SETTING=VALUE...]]: log in with open-iscsi and print the new disk's path.
kernel_login() {
	local iqn=$1 port=$2 transport=${3:-iser} session disk setting
	local node=(iscsiadm -m node -T "$iqn" -p "$LAB_IP:$port")
	start_iscsid
	"${node[@]}" -o new >/dev/null
	"${node[@]}" -o update -n iface.transport_name -v "$transport"
	"${node[@]}" -o update -n node.session.initial_login_retry_max -v 1
	for setting in "${@:4}"; do "${node[@]}" -o update -n "${setting%%=*}" -v "${setting#*=}"; done
	"${node[@]}" --login >&2 || return
	for _ in $(seq 100); do
		for session in /sys/class/iscsi_session/*; do
			[[ $(<"$session/targetname") == "$iqn" ]] || continue
			for disk in "$session"/device/target*/*/block/*; do
				[[ -b /dev/${disk##*/} ]] && echo "/dev/${disk##*/}" && return
			done
		done
		sleep 0.2
	done
	return 1
}

# kernel_logout IQN PORT
kernel_logout() {
	iscsiadm -m node -T "$1" -p "$LAB_IP:$2" --logout >&2
	iscsiadm -m node -T "$1" -p "$LAB_IP:$2" -o delete
}
