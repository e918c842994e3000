#!/usr/bin/env bash
# Usage: scripts/check-install.sh [package] [user] [conda] [pip] [readme]
# Tries each way to install in a minimal Debian root: the .deb; and as an ordinary user, the last
# commit with Debian's libraries, with conda-forge's, and by pip. It needs root, 6 GB, for conda
# micromamba, and on 2 cores about 10 minutes for each.
# `readme` runs the README's two commands there. That takes an hour and 15 GB, so it must be named.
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

# A user who has a compiler, MPI and the repository.
add_builder_and() {
  add_user_and g++ git libopenmpi-dev openmpi-bin "$@"
  git clone --quiet --bare --no-hardlinks "$checkout" "$root/home/user/shardpress.git"
  inside root 'chown -R user /home/user'
}

job=(--job w4a16-gptq --device cpu --threads 1)

# run_job PROGRAM
run_job() {
  inside user "$1 --version
    mpirun -n 2 --oversubscribe $1 compress /srv/model out ${job[*]} --calibration /srv/ids.jsonl
    $1 verify out"
}

has_same_bytes() {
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
  has_same_bytes
}

check_user() {
  say "Building as an ordinary user"
  fresh_root
  add_builder_and cmake make pkg-config
  cp -r "$checkout/tests/scripts/consumer" "$root/home/user"
  inside root 'chown -R user /home/user'
  # shellcheck disable=SC2016  # The inner shell expands it.
  inside user 'git clone --quiet "file://$PWD/shardpress.git" clone && clone/scripts/install.sh prefix
    rm -rf clone shardpress.git && mv prefix moved'
  run_job moved/bin/shardpress
  has_same_bytes
  inside user 'cmake -S consumer -B consumer/build -DCMAKE_PREFIX_PATH=/home/user/moved
    cmake --build consumer/build && consumer/build/consumer sparse.safetensors'
}

# Another release of oneDNN may round otherwise, so here one rank is the judge of two.
check_conda() {
  say "Building as an ordinary user, with conda-forge's libraries"
  has_command micromamba || fail "there is no micromamba on the PATH" "install it, or leave out 'conda'"
  fresh_root
  add_builder_and
  install -m 755 "$(command -v micromamba)" "$root/usr/local/bin"
  # shellcheck disable=SC2016  # The inner shell expands it.
  inside user 'git clone --quiet "file://$PWD/shardpress.git" clone
    micromamba create --yes --quiet --prefix ~/libraries --file clone/environment.yml
    SHARDPRESS_LIBRARIES=~/libraries clone/scripts/install.sh prefix && rm -rf clone'
  run_job prefix/bin/shardpress
  inside user "prefix/bin/shardpress selftest --quick >/dev/null
    prefix/bin/shardpress compress /srv/model alone ${job[*]} --calibration /srv/ids.jsonl
    diff --recursive --exclude shardpress alone out"
}

check_pip() {
  say "Installing with pip from a git URL, as an ordinary user"
  fresh_root
  add_builder_and pkg-config python3-venv
  # shellcheck disable=SC2016  # The inner shell expands it.
  inside user 'python3 -m venv venv && venv/bin/pip install --quiet "git+file://$PWD/shardpress.git"'
  run_job venv/bin/shardpress
  has_same_bytes
  inside user "venv/bin/python -c 'import shardpress; shardpress.verify(\"out\", ranks=2)'"
}

check_readme() {
  say "Running the README's commands"
  fresh_root
  git clone --quiet --no-hardlinks "$checkout" "$root/root/shardpress"
  inside root 'cd shardpress && scripts/quickstart.sh && scripts/test.sh'
}

((EUID == 0)) || fail "only root can make a Debian root" "run it with sudo"
routes=(package user conda pip)
(($# > 0)) || set -- "${routes[@]}"
routes+=(readme)
for route; do
  printf '%s\n' "${routes[@]}" | grep -qxFe "$route" || fail "there is no check '$route'" "choose from: ${routes[*]}"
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
