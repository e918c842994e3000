#!/usr/bin/env bash
# Usage: scripts/check-install.sh [package] [user]
# Tries both ways to install, each in a minimal Debian root: the .deb, and an ordinary user's build
# of the last commit. It needs root, 3 GB and, on 2 cores, about 15 minutes.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

make_root() {
  local release mirror
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  # shellcheck disable=SC2016  # These are apt's variables.
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $release" | sed -n 1p)
  say "Making a minimal root of $release"
  debootstrap --variant=minbase --include=ca-certificates "$release" "$work/minimal" "$mirror" >/dev/null
  # It reaches the mirror as this system does.
  cp -rL /etc/{hosts,resolv.conf} "$work/minimal/etc"
  cp -rL /etc/ssl/certs/ca-certificates.crt "$work/minimal/etc/ssl/certs"
  apt-config dump Acquire::http Acquire::https >"$work/minimal/etc/apt/apt.conf.d/network"

  SHARDPRESS_BUILD=$build python3 "$checkout/scripts/generate_model.py" "$work/minimal/srv/model" \
    --shape tiny-llama
  echo "{\"input_ids\": [$(seq -s , 200)]}" >"$work/minimal/srv/ids.jsonl"
  chmod -R a+rX "$work/minimal/srv"
}

fresh_root() {
  rm -rf "$root"
  cp -a "$work/minimal" "$root"
}

# inside USER COMMANDS: the mounts last only as long as the commands.
inside() {
  # shellcheck disable=SC2016  # The inner shell expands them.
  unshare --mount bash -ec 'for part in dev proc sys; do mount --rbind "/$part" "$1/$part"; done
    exec chroot "$1" runuser -u "$2" -- bash -euo pipefail -c "cd; $3"' - "$root" "$@"
}

add_user_and() {
  inside root "useradd --create-home user && apt-get -qq update &&
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $* >/dev/null"
}

# run_job PROGRAM: its files must be those of this checkout's build.
run_job() {
  local job=(--job w4a16-gptq --device cpu --threads 1)
  inside user "$1 --version
    mpirun -n 2 --oversubscribe $1 compress /srv/model out ${job[*]} --calibration /srv/ids.jsonl
    $1 verify out"
  "$build/bin/shardpress" compress "$root/srv/model" "$root/expected" "${job[@]}" \
    --calibration "$root/srv/ids.jsonl" &>/dev/null
  diff --recursive --exclude shardpress "$root/expected" "$root/home/user/out"
}

check_package() {
  say "Installing the .deb"
  fresh_root
  (cd "$build" && cpack -G DEB -B "$work/packages" >/dev/null)
  cp "$work"/packages/shardpress_*.deb "$root/srv"
  add_user_and '/srv/shardpress_*.deb'
  run_job shardpress
}

check_user() {
  say "Building as an ordinary user"
  fresh_root
  add_user_and g++ cmake make pkg-config git libopenmpi-dev openmpi-bin
  git clone --quiet --bare --no-hardlinks "$checkout" "$root/home/user/shardpress.git"
  cp -r "$checkout/tests/scripts/consumer" "$root/home/user"
  inside root 'chown -R user /home/user'
  # shellcheck disable=SC2016  # The inner shell expands it.
  inside user 'git clone --quiet "file://$PWD/shardpress.git" clone && clone/scripts/install.sh prefix
    rm -rf clone shardpress.git && mv prefix moved'
  run_job moved/bin/shardpress
  inside user 'cmake -S consumer -B consumer/build -DCMAKE_PREFIX_PATH=/home/user/moved
    cmake --build consumer/build && consumer/build/consumer sparse.safetensors'
}

((EUID == 0)) || fail "only root can make a Debian root" "run it with sudo"
(($# > 0)) || set -- package user
for route; do
  [[ $route == package || $route == user ]] || fail "there is no check '$route'" "choose from: package user"
done
install_packages debootstrap dpkg-dev file git python3
update_package_lists
configure
compile shardpress shardpress_api shardpress_manual
use_local_mpi
export OMPI_MCA_plm=isolated LC_ALL=C.UTF-8
unset SHARDPRESS_BUILD
work=$(mktemp -d)
root=$work/root
trap 'rm -rf --one-file-system "$work"' EXIT
make_root
for route; do "check_$route"; done
say "All checks passed"
