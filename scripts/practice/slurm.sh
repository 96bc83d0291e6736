# shellcheck shell=bash disable=SC2154,SC2034
# Two nodes on this machine, with two pretend GPUs each.

config_setting=SLURM_CONF=$pool/slurm.conf
accounting=${JAXHPC_PRACTICE_ACCOUNTING:-1}
var=$pool/var

link_programs() {
    local name path complete=1
    local programs=(slurmctld slurmd slurmstepd munged munge sbatch srun salloc squeue sinfo scancel scontrol sacct)
    ((accounting == 0)) || programs+=(slurmdbd mariadbd)
    for name in "${programs[@]}"; do installed "$name" >/dev/null || complete=0; done
    ((complete)) || unpack_debian slurmctld slurmd slurm-client munge slurmdbd mariadb-server-core
    plugin_setting=
    ((complete)) || plugin_setting=PluginDir=$(echo "$software"/usr/lib/*/slurm-wlm)
    for name in "${programs[@]}"; do
        if ((complete)); then
            path=$(installed "$name")
        else
            # Debian installs the daemons as NAME-wlm, and makes the plain names in a script.
            path=$(find "$software"/usr/{bin,sbin} -type f \( -name "$name" -o -name "$name-wlm" \))
        fi
        ln -s "$path" "$pool/bin/$name"
    done
}

# A process's start time tells it from a later one with the same id.
born() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }
alive() {
    local pid since
    [[ -f $pool/$1.id ]] && read -r pid since <"$pool/$1.id" && [[ $since && $(born "$pid") == "$since" ]]
}
gone() { ! alive "$1"; }
running() { alive slurmctld; }
spawn() { # NAME COMMAND...
    setsid "$as_pool_user" "${@:2}" </dev/null >>"$var/log/$1.out" 2>&1 &
    echo "$! $(born $!)" >"$pool/$1.id"
}
listening() { grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$1") [0:]+ 0A" /proc/net/tcp /proc/net/tcp6; }
queue_empty() { [[ -z $(timeout 5 "$as_pool_user" squeue -h) ]]; }
nodes_idle() { [[ $("$as_pool_user" sinfo -h -p main -t idle -o '%D %t') == "2 idle" ]]; }

write_config() {
    cat >"$pool/slurm.conf" <<END
ClusterName=practice
FirstJobId=$first_job
$plugin_setting
SlurmctldHost=localhost($address)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$account
SlurmdUser=$account
AuthType=auth/munge
# A requeued job waits for cred_expire seconds (120 by default).
AuthInfo=socket=$var/run/munge.sock,cred_expire=10
StateSaveLocation=$var/state
SlurmdSpoolDir=$var/spool/%n
SlurmctldPidFile=$var/run/slurmctld.pid
SlurmdPidFile=$var/run/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=2
JobAcctGatherParams=OverMemoryKill
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=15
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=32768 Gres=gpu:a100:2
NodeName=node1 NodeHostname=localhost NodeAddr=$address Port=$((port + 1))
NodeName=node2 NodeHostname=localhost NodeAddr=$address Port=$((port + 2))
PartitionName=main Nodes=node[1-2] Default=YES PriorityTier=1
PartitionName=urgent Nodes=node[1-2] PriorityTier=2 PreemptMode=OFF
END
    # Slurm sets CUDA_VISIBLE_DEVICES only for device files, so plain files will not do.
    ln -sf /dev/null "$pool/gpu0"
    ln -sf /dev/zero "$pool/gpu1"
    echo "NodeName=node[1-2] Name=gpu Type=a100 File=$pool/gpu[0-1]" >"$pool/gres.conf"
    # From version 23 on, slurmd takes over a cgroup unless told not to.
    rm -f "$pool/cgroup.conf"
    [[ $("$as_pool_user" slurmd -V) =~ \ 2[0-2]\. ]] || echo CgroupPlugin=disabled >"$pool/cgroup.conf"
    ((accounting == 0)) || write_accounting_config
    cat "$extra_config" >>"$pool/slurm.conf"
}

write_accounting_config() {
    cat >>"$pool/slurm.conf" <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=$address
AccountingStoragePort=$((port + 3))
AccountingStoragePass=$var/run/munge.sock
AccountingStorageTRES=gres/gpu
END
    install -m 600 -o "$account" /dev/stdin "$pool/slurmdbd.conf" <<END
$plugin_setting
DbdHost=localhost
DbdAddr=$address
DbdPort=$((port + 3))
CommunicationParameters=NoInAddrAny
SlurmUser=$account
AuthType=auth/munge
AuthInfo=socket=$var/run/munge.sock
PidFile=$var/run/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=$account
END
}

start_accounting() {
    # No system tables and no passwords: the only way in is a socket in a mode-700 folder.
    local socket=$var/private/db.sock
    # Made beforehand: slurmdbd would make it after a failed connection, which libmariadb does not survive.
    "$as_pool_user" mkdir -p "$var/private/db/slurm_acct_db"
    spawn mariadbd mariadbd --no-defaults --datadir="$var/private/db" --socket="$socket" \
        --skip-networking --skip-grant-tables --innodb-log-file-size=16M --innodb-flush-log-at-trx-commit=0
    wait_for 30 test -S "$socket"
    spawn slurmdbd MYSQL_UNIX_PORT="$socket" slurmdbd -D
    wait_for 30 listening $((port + 3))
}

start() {
    # NoInAddrAny makes each daemon listen on whatever the host name resolves to.
    address=$(getent ahostsv4 "$(uname -n)" | awk 'NR == 1 {print $1}') || true
    [[ $address == 127.* ]] ||
        die "Slurm would listen on '$address', not on loopback. Map $(uname -n) to 127.0.0.1 in /etc/hosts."
    port=16817
    while listening $port || listening $((port + 1)) || listening $((port + 2)) || listening $((port + 3)); do
        port=$((port + 4))
    done
    cd "$var" || return
    "$as_pool_user" mkdir -p run log state spool/node1 spool/node2 private
    chmod 700 private
    write_config

    head -c 128 /dev/urandom | install -m 600 -o "$account" /dev/stdin private/key
    spawn munged munged --foreground --key-file="$var/private/key" --socket="$var/run/munge.sock" \
        --pid-file="$var/run/munged.pid" --seed-file="$var/private/seed"
    wait_for 10 "$as_pool_user" munge -n -S "$var/run/munge.sock"
    ((accounting == 0)) || start_accounting
    spawn slurmctld slurmctld -D
    wait_for 30 listening "$port"
    local node
    for node in node1 node2; do spawn $node slurmd -D -N $node -d "$pool/bin/slurmstepd"; done
    wait_for 30 nodes_idle
}

stop() {
    local name pid
    if running; then
        timeout 10 "$as_pool_user" scancel --user "$account" || true
        wait_for 20 queue_empty || echo "practice_cluster.sh: some jobs did not end" >&2
    fi
    for name in node1 node2 slurmctld slurmdbd mariadbd munged; do
        if alive $name; then
            read -r pid _ <"$pool/$name.id"
            kill "$pid"
            wait_for 15 gone $name || kill -9 "$pid"
        fi
        rm -f "$pool/$name.id"
    done
}
