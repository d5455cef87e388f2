#!/usr/bin/env bash
# Runs COUNT copies of DIR/job one after the other, on a Slurm of one node with one GPU. It needs root.
# It creates DIR/go once all but the first job wait, and returns once all have ended.
set -euo pipefail
dir=$1 count=$2

# auth/none trusts every caller, so Slurm gets a network of its own. With the PID namespace, the kernel ends
# every daemon and job when this script ends.
if (($$ != 1)); then
  exec unshare --net --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
ip link set lo up
# Slurm resolves with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count as IPv4.
ip address add 127.0.0.2/8 dev lo

cd "$dir"
mkdir state spool
export SLURM_CONF=$dir/slurm.conf
cat >slurm.conf <<END
ClusterName=bench
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 $(slurmd -C | sed -n '1s/^NodeName=[^ ]* //p') Gres=gpu:1
PartitionName=main Nodes=n1 Default=YES
END
echo 'Name=gpu File=/dev/null' >gres.conf

# Takes the seconds to wait, and then the command that has to succeed.
await() {
  local end=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < end)) || { tail -n 15 ./*.log >&2 && exit 1; }
    sleep 0.25
  done
}
is_idle() { [[ $(sinfo -h -o %t 2>/dev/null) == idle ]]; }
all_wait() { (($(squeue -h -t PENDING | wc -l) == count - 1)); }
all_have_ended() { (($(wc -l <"$dir/times") == 2 * count)); }

slurmctld -D &>slurmctld.log &
slurmd -D -N n1 &>slurmd.log &
await 20 is_idle
for ((number = 0; number < count; number++)); do
  sbatch --quiet --gres=gpu:1 --output=/dev/null job
done
await 30 all_wait
# A submission puts off the scheduler's next pass by up to 3 s.
sleep 4
touch go
await $((count * 40)) all_have_ended
