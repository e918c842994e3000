# shellcheck shell=bash
# Sourced by the batch scripts in this folder. It defines `run_shardpress`, which starts the program
# on the whole allocation, and requeues the job if a warning or pre-emption stops the program.
# `shardpress plan --sbatch` copies it into its script, and sets `planned_program`.

readonly stopped_by_warning=75 segmentation_fault=139 startup_seconds=90
program=${planned_program:-${SHARDPRESS_BUILD:-$SHARDPRESS_CHECKOUT/build}/bin/shardpress}
# In an installation, these scripts are in share/shardpress.
if [[ -z ${planned_program:-}${SHARDPRESS_BUILD:-} && ${SHARDPRESS_CHECKOUT%/} == */share/shardpress ]]; then
  program=${SHARDPRESS_CHECKOUT%/share/shardpress*}/bin/shardpress
fi
restarts=${SLURM_RESTART_COUNT:-0}
max_restarts=${SHARDPRESS_MAX_RESTARTS:-20}
warnings=0 launcher_pid=
# Only compress resumes. Another command gains by a requeue only if compress used part of this run.
compressed_in_this_run=
# One task of an array has the array's own id, which would name them all.
job=${SLURM_JOB_ID:-}
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

say() {
  printf '%(%F %T)T %s\n' -1 "$*" >&2
}

# fail CAUSE REMEDY
fail() {
  say "error: $1"$'\n'"  remedy: $2"
  exit 1
}

load_modules() {
  local modules
  read -ra modules <<<"${SHARDPRESS_MODULES:-}"
  ((${#modules[@]} > 0)) || return 0
  command -v module >/dev/null ||
    fail "SHARDPRESS_MODULES is set, but this shell has no module command" \
      "unset it, and load the modules before you submit"
  # Sites' module functions read unset variables.
  set +u
  module load "${modules[@]}" ||
    fail "could not load the modules ${modules[*]}" "correct SHARDPRESS_MODULES"
  set -u
}

choose_launcher() {
  case ${SHARDPRESS_LAUNCHER:-srun} in
  srun)
    # Some versions of srun do not inherit the cores per task from sbatch.
    launcher=(srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
    # Killing the others as soon as one rank exits would turn exit code 75 into 143.
    launcher+=(--kill-on-bad-exit=0 --wait="${SLURM_WAIT:-60}")
    ;;
  mpirun)
    # Open MPI would bind a rank to one core or socket, whatever its share is.
    launcher=(mpirun --bind-to none)
    ;;
  *) fail "SHARDPRESS_LAUNCHER is '$SHARDPRESS_LAUNCHER'" "set it to srun or mpirun" ;;
  esac
  command -v "${launcher[0]}" >/dev/null ||
    fail "${launcher[0]} is not on the PATH" "name its module in SHARDPRESS_MODULES"
}

# The warning comes to this shell alone, because Slurm cannot reach all of mpirun's ranks.
pass_on_warning() {
  warnings=$((warnings + 1))
  say "warned that the job's time is nearly up"
  [[ -z $launcher_pid ]] || kill -USR1 "$launcher_pid" 2>/dev/null || true
}

requeue() {
  say "requeueing job $job"
  scontrol requeue "$job" || fail "Slurm would not requeue the job" "submit it again to resume"
  exit "$stopped_by_warning"
}

# requeue_if_useful COMMAND. It gives up with exit code 1, since some clusters requeue on 75.
requeue_if_useful() {
  if [[ $1 != compress && -z $compressed_in_this_run ]]; then
    fail "$1 ran out of time, and cannot resume" "submit it again with a longer --time"
  fi
  if ((restarts >= max_restarts)); then
    fail "the job has been restarted $restarts times, and is unfinished" \
      "submit it again to resume, with a longer --time if its log shows no progress"
  fi
  requeue
}

# Slurm kills the ranks when a grace time begins, and does not requeue a job that then fails.
is_preempted() {
  [[ $(scontrol show job "$job") == *" PreemptTime="[0-9]* ]]
}

# launch COMMAND ARGUMENT...: sets `status` to the launcher's exit code.
launch() {
  say "${launcher[*]} $program ${*@Q}"
  # A shell runs its traps during `wait`, but not during a command in the foreground.
  "${launcher[@]}" "$program" "$@" &
  launcher_pid=$!
  local seen=-1
  while ((seen != warnings)); do
    seen=$warnings status=0
    wait "$launcher_pid" || status=$?
  done
  launcher_pid=
  say "$1 ended with exit code $status"
}

# run_shardpress COMMAND ARGUMENT...: returns only if the command succeeds.
run_shardpress() {
  (($# > 0)) || fail "no command was given" "put shardpress's arguments after the script's name"
  ((warnings == 0)) || requeue_if_useful "$1"
  local status started=$SECONDS
  launch "$@"
  # A rank can crash while MPI starts. That is rare, but a long job starts many times.
  if ((status == segmentation_fault && warnings == 0 && SECONDS - started <= startup_seconds)); then
    say "a rank crashed as it started, so trying once more"
    launch "$@"
  fi
  ((status != 0)) || return 0
  if is_preempted; then
    say "the job is being pre-empted"
    requeue
  fi
  # The warning kills a launcher or a rank that has only just started.
  if ((status == stopped_by_warning || (warnings > 0 && status > 128))); then
    requeue_if_useful "$1"
  fi
  exit "$status"
}

trap pass_on_warning USR1
[[ -n $job ]] || fail "this is not a Slurm job" "submit the script with sbatch"
[[ $max_restarts =~ ^(0|[1-9][0-9]*)$ ]] ||
  fail "SHARDPRESS_MAX_RESTARTS is '$max_restarts'" "set it to a whole number"
[[ -x $program ]] ||
  fail "there is no program $program" "build it, or set SHARDPRESS_BUILD to the folder that has bin/"
say "job $job, run $((restarts + 1)), on $SLURM_JOB_NODELIST"
load_modules
choose_launcher
