#!/usr/bin/env bash
# A real Slurm + SSH cluster on one Linux machine, for tests. Run as root.
#
#   testbed.sh install                       apt-install what is missing
#   env=$(testbed.sh up DIR) && eval "$env"  start it; files go under DIR
#   "$TESTBED_ON" HOST CMD...                run CMD on HOST (same cwd and env)
#   testbed.sh down DIR                      end its processes; logs are kept
#
# Hosts: login, node1, node2, node3 (partition "debug"; 4 CPUs and 2 fake GPUs
# a node; jobs in "urgent" preempt). Each has its own network (eth0, no
# route out), hostname and /run.
# The rest of the file system and the process table are the machine's.
# TESTBED_SLURM_CONF may hold more lines for slurm.conf.
# Exports: TESTBED_ON, TESTBED_DIR, TESTBED_NODES, TESTBED_LOGS.
set -euo pipefail
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH

HOSTS=(login node1 node2 node3)
NET=10.77.0     # hosts are .10 to .13; exists only inside the namespaces
IN=/run/testbed # where hosts see $STATE: short, whatever DIR is called

die() { echo "testbed: $*" >&2; exit 1; }

install_packages() {
    local pkg missing=()
    for pkg in slurm-wlm munge openssh-server openssh-client iproute2; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$pkg" 2>/dev/null) == installed ]] || missing+=("$pkg")
    done
    ((${#missing[@]})) || return 0
    # Packages ask policy-rc.d before they start a service; 101 means "do not".
    POLICY=/usr/sbin/policy-rc.d
    if [[ -e $POLICY || -L $POLICY ]]; then
        mv "$POLICY" "$POLICY.$$"
        trap 'mv -f "$POLICY.$$" "$POLICY"' EXIT
    else
        trap 'rm -f "$POLICY"' EXIT
    fi
    printf '#!/bin/sh\nexit 101\n' >"$POLICY"
    chmod 755 "$POLICY"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Succeeds if process $1 is in this testbed. The mark is in each host's private
# /run, so daemons and orphans carry it and a recycled pid does not.
is_member() {
    local mark
    { IFS= read -rd '' mark <"/proc/$1/root/run/testbed.id"; } 2>/dev/null && [[ $mark == "$DIR" ]]
}

find_members() {
    local p
    MEMBERS=()
    for p in /proc/[0-9]*; do
        p=${p#/proc/}
        if [[ $p != "$$" ]] && is_member "$p"; then MEMBERS+=("$p"); fi
    done
}

write_config() {
    local i cgroup=disabled
    mkdir -p "$STATE"/{log,slurm,ssh}
    printf '127.0.0.1 localhost\n::1 localhost\n' >"$STATE/hosts"
    for i in "${!HOSTS[@]}"; do echo "$NET.1$i ${HOSTS[i]}"; done >>"$STATE/hosts"
    (umask 077 && head -c 128 /dev/urandom >"$STATE/munge.key")

    # cred_expire is also how long a requeued job waits (default: 2 minutes).
    printf '%s\n' ClusterName=testbed SlurmctldHost=login SlurmUser=root \
        AuthType=auth/munge AuthInfo=cred_expire=10 MailProg=/bin/true MpiDefault=none \
        StateSaveLocation=/run/spool SlurmdSpoolDir=/run/spool \
        "SlurmctldLogFile=$IN/log/login.slurmctld.log" "SlurmdLogFile=$IN/log/%n.slurmd.log" \
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none PropagateResourceLimits=NONE \
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU GresTypes=gpu \
        SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1 \
        SlurmdParameters=config_overrides ReturnToService=2 SlurmdTimeout=300 KillWait=15 \
        'NodeName=node[1-3] CPUs=4 RealMemory=16384 Gres=gpu:2' \
        PreemptType=preempt/partition_prio PreemptMode=REQUEUE \
        'PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP' \
        'PartitionName=urgent Nodes=ALL PriorityTier=2 MaxTime=10 State=UP' \
        "${TESTBED_SLURM_CONF:-}" \
        >"$STATE/slurm/slurm.conf"
    echo 'Name=gpu File=/run/gpu[0-1]' >"$STATE/slurm/gres.conf"
    # Before 24.05 the plugin cannot be disabled, but v1 does nothing if unused.
    if dpkg --compare-versions "$(slurmd -V | awk '{print $2}')" lt 24.05; then cgroup=cgroup/v1; fi
    echo "CgroupPlugin=$cgroup" >"$STATE/slurm/cgroup.conf"

    for i in host_key id; do ssh-keygen -q -t ed25519 -N '' -C testbed -f "$STATE/ssh/$i"; done
    echo "* $(<"$STATE/ssh/host_key.pub")" >"$STATE/ssh/known_hosts"
    printf '%s\n' 'IdentityFile /etc/ssh/id' 'IdentitiesOnly yes' 'BatchMode yes' \
        'UserKnownHostsFile /etc/ssh/known_hosts' 'UpdateHostKeys no' >"$STATE/ssh/ssh_config"
    printf '%s\n' 'HostKey /etc/ssh/host_key' 'AuthorizedKeysFile /etc/ssh/id.pub' \
        'AuthenticationMethods publickey' 'PermitRootLogin prohibit-password' 'StrictModes no' \
        'UsePAM yes' 'MaxStartups 100' 'Subsystem sftp internal-sftp' >"$STATE/ssh/sshd_config"
    # The key is the only check, so a locked root password does not get in the way.
    printf '%s required pam_permit.so\n' auth account session >"$STATE/pam"

    {
        printf '#!%s\n' "$BASH"
        declare -p DIR STATE
        declare -f die is_member
        cat <<EOF
((\$# >= 2)) || die "usage: \$0 HOST CMD..."
{ read -r _pid <"\$STATE/\$1.pid"; } 2>/dev/null && is_member "\$_pid" || die "host \$1 is not up"
exec $(type -P nsenter) -t "\$_pid" -n -u -m -- $(type -P env) -C "\$PWD" -- "\${@:2}"
EOF
    } >"$STATE/on"
    chmod 755 "$STATE/on"
}

# Runs in the new namespaces of host $1 and leaves a process to hold them open.
init_host() {
    mount -n -t tmpfs -o mode=755 tmpfs /run
    printf '%s\0' "$DIR" >/run/testbed.id
    mkdir "$IN" /run/{lock,munge,spool,sshd}
    mount -n --bind "$STATE" "$IN"
    cp "$IN/hosts" /run/hosts
    mount -n --bind /run/hosts /etc/hosts
    mount -n --bind "$IN/slurm" /etc/slurm
    mount -n --bind "$IN/ssh" /etc/ssh
    mount -n --bind "$IN/pam" /etc/pam.d/sshd
    mount -n -t sysfs sysfs /sys # this host's interfaces, and no cgroup tree
    if [[ -d ~root/.ssh ]]; then mount -n -t tmpfs -o mode=700 tmpfs ~root/.ssh; fi
    ln -s /dev/null /run/gpu0
    ln -s /dev/zero /run/gpu1
    hostname "$1"
    ip link set lo up
    setsid sleep infinity &
    echo $! >"$IN/$1.pid"
}

on() { "$STATE/on" "$1" env -i PATH="$PATH" "${@:2}" 3>&-; }

start_cluster() {
    local i host
    write_config
    for host in switch "${HOSTS[@]}"; do
        unshare --net --uts --mount --propagation private "$BASH" -euc \
            "$(declare -p DIR STATE IN; declare -f init_host); init_host $host" 3>&-
    done
    on switch ip link add br0 up type bridge
    for i in "${!HOSTS[@]}"; do
        host=${HOSTS[i]}
        on switch ip link add "$host" type veth peer name eth0 netns "$(<"$STATE/$host.pid")"
        on switch ip link set "$host" master br0 up
        on "$host" ip addr add "$NET.1$i/24" dev eth0
        on "$host" ip link set eth0 up
        # One munged a host, as on a real cluster: each accepts a credential once.
        on "$host" munged --force --key-file="$IN/munge.key" --pid-file=/run/munge/pid \
            --seed-file=/run/munge/seed --log-file="$IN/log/$host.munged.log"
        on "$host" "$(type -P sshd)" -E "$IN/log/$host.sshd.log"
    done
    on login slurmctld
    for host in "${HOSTS[@]:1}"; do on "$host" slurmd; done
    until [[ $(on login timeout 5 sinfo -h -o '%D %t') == '3 idle' ]]; do
        ((SECONDS < 60)) || die "the nodes did not become idle"
        sleep 0.2
    done
    for host in "${HOSTS[@]:1}"; do on login timeout 20 ssh "$host" true; done
}

up() {
    local tool
    for tool in slurmctld slurmd sinfo munged sshd ssh ip; do
        type -P "$tool" >/dev/null || die "$tool is missing; run: $0 install"
    done
    find_members
    ((${#MEMBERS[@]} == 0)) || die "already up in $DIR; run down first"
    umask 022
    rm -rf "$STATE"
    mkdir -p "$STATE/log"
    cd /
    exec 3>&2
    trap 'exit 1' HUP INT TERM
    trap 'down 2>&3; { echo "testbed: up failed"; tail -n 15 "$STATE"/log/*; } >&3; exit 1' EXIT
    # Daemons must not inherit the caller's pipes, or $(...) would never return.
    start_cluster </dev/null >>"$STATE/log/up.log" 2>&1
    trap - EXIT
    printf 'export %s=%q\n' TESTBED_ON "$STATE/on" TESTBED_DIR "$DIR" \
        TESTBED_NODES "${HOSTS[*]:1}" TESTBED_LOGS "$STATE/log"
}

down() {
    local deadline=$((SECONDS + 20))
    while find_members && ((${#MEMBERS[@]})); do
        ((SECONDS < deadline)) || die "could not end: ${MEMBERS[*]}"
        kill -KILL "${MEMBERS[@]}" 2>/dev/null || :
        sleep 0.1
    done
}

case ${1:-}:$# in
    install:1 | up:2 | down:2) ((EUID == 0)) || die "must be run as root" ;;
    *) die "usage: $0 install | up DIR | down DIR" ;;
esac
if [[ $1 == install ]]; then
    install_packages
else
    DIR=$(realpath -m -- "$2")
    STATE=$DIR/testbed-state
    if [[ $1 == up ]]; then up; else down; fi
fi
