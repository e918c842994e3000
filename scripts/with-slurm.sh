#!/usr/bin/env bash
# Usage: with-slurm.sh COMMAND...
# Runs a command beside a real Slurm of its own, in namespaces that have only a loopback network and
# end with the command. The nodes n1 and n2 each claim 64 cores and 8 GPUs. Jobs in the partition
# `urgent` pre-empt those in `batch`. It needs root, and exits with 77 where it cannot run.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

nodes=(n1 n2)
PATH+=:/usr/sbin

# Debian starts and enables a service when it installs it. Those that were there before are not ours.
install_slurm() {
  local service new_services=()
  for service in slurmd slurmctld munge; do
    has_command "$service" || new_services+=("$service")
  done
  install_packages munge slurmctld slurmd slurm-client libpmix-dev openmpi-bin iproute2 procps
  for service in "${new_services[@]}"; do
    invoke-rc.d --quiet "$service" stop >&2
    update-rc.d "$service" disable >&2
  done
}

write_configuration() {
  mkdir "$folder"/{state,spool,tmp}
  local node gpu port=16820
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
MailProg=/bin/true
# A requeued job waits until its credential expires, by default for two minutes.
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool/%n
TmpFS=$folder/tmp/%n
SlurmctldPidFile=$folder/controller.pid
SlurmdPidFile=$folder/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
KillWait=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=batch Nodes=ALL Default=YES PriorityTier=1 GraceTime=5
PartitionName=urgent Nodes=ALL PriorityTier=2
END
  echo "127.0.0.1 localhost ${nodes[*]}" >"$folder/hosts"
  for node in "${nodes[@]}"; do
    mkdir "$folder"/{spool,tmp}/"$node"
    echo "NodeName=$node NodeAddr=127.0.0.1 Port=$((++port)) CPUs=64 RealMemory=256000 Gres=gpu:8"
  done >>"$SLURM_CONF"
  # Slurm hands out GPUs only if each has a device file.
  for gpu in {0..7}; do ln -s /dev/null "$folder/gpu$gpu"; done
  echo "Name=gpu File=$folder/gpu[0-7] Flags=nvidia_gpu_env" >"$folder/gres.conf"
  echo CgroupPlugin=cgroup/v1 >"$folder/cgroup.conf"
  mungekey --create --keyfile="$folder/munge.key"
}

# The first process of the namespaces. When it ends, the kernel ends all the others.
run_daemons() {
  ip link set lo up
  # With no other address than 127.0.0.1, Slurm resolves no name at all.
  ip address add 127.0.0.2/8 dev lo
  mount --bind "$folder/hosts" /etc/hosts
  # Killed ranks leave their shared memory behind.
  mount -t tmpfs tmpfs /dev/shm
  munged --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munge.pid" --log-file="$folder/munge.log" --seed-file="$folder/munge.seed"
  slurmctld -D -c &>"$folder/controller.log" &
  local node
  for node in "${nodes[@]}"; do
    # MPI tells nodes apart by their host names.
    unshare --uts sh -c "hostname $node && exec slurmd -D -N $node" &>"$folder/$node.log" &
  done
  wait -n
}

in_cluster() {
  local namespace=/proc/$cluster/ns
  nsenter --net="$namespace/net" --mount="$namespace/mnt" --pid="$namespace/pid_for_children" \
    --wd="$PWD" "$@"
}

nodes_are_idle() {
  [[ -f $folder/controller.pid ]] &&
    [[ $(in_cluster sinfo --noheader --partition=batch --format='%D %t') == "${#nodes[@]} idle" ]]
}

wait_for_nodes() {
  local deadline=$((SECONDS + 60))
  until nodes_are_idle 2>/dev/null; do
    if ((SECONDS > deadline)) || ! kill -0 "$cluster" 2>/dev/null; then
      tail "$folder"/*.log >&2 || true
      fail "Slurm did not start" "see the ends of its logs, above"
    fi
    sleep 0.1
  done
}

stop_cluster() {
  if [[ -n ${cluster:-} ]]; then
    # unshare outlives the first process, which outlives all the others.
    pkill -KILL --parent "$cluster" || kill -KILL "$cluster" 2>/dev/null || true
    wait "$cluster" 2>/dev/null || true
  fi
  rm -rf "$folder"
}

if [[ ${1:-} == --daemons ]]; then
  folder=${SLURM_CONF%/*}
  run_daemons
  exit
fi

(($# > 0)) || fail "no command was given" "run, for example: $0 bash"
namespaces=(--net --mount --pid --kill-child --mount-proc)
if ((EUID != 0)) || ! unshare "${namespaces[@]}" true; then
  (fail "a private Slurm needs root, and network, mount and PID namespaces" \
    "run this as root, and in a container allow it CAP_SYS_ADMIN and CAP_NET_ADMIN") || exit 77
fi
install_slurm

# Settings for the user's own cluster do not apply to this one.
unset "${!SLURM_@}" "${!SBATCH_@}" "${!SRUN_@}"
# Not under TMPDIR, since the paths of sockets must be short.
folder=$(mktemp --directory /tmp/slurm.XXXXXX)
trap stop_cluster EXIT
export SLURM_CONF=$folder/slurm.conf
write_configuration
setsid setpriv --pdeathsig KILL unshare "${namespaces[@]}" "$0" --daemons &>"$folder/daemons.log" &
cluster=$!
wait_for_nodes

use_local_mpi
export OMPI_MCA_btl=self,vader,tcp
# The nodes claim more cores than there are, so no rank may spin while it waits.
export OMPI_MCA_mpi_yield_when_idle=1 OMP_WAIT_POLICY=passive
in_cluster "$@"
