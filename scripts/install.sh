#!/usr/bin/env bash
# Usage: scripts/install.sh PREFIX [CMAKE_OPTION...]
# Builds with the compiler, MPI and CUDA on the PATH, and installs, all without root. On Debian and
# Ubuntu, libraries that the system lacks are fetched, and go into the installation. Elsewhere,
# SHARDPRESS_LIBRARIES names the folder of an environment that was made from environment.yml.
set -euo pipefail
export SHARDPRESS_BUILD=${SHARDPRESS_BUILD:-$(dirname "$0")/../build-install}
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

sysroot=$build/sysroot

private_apt() {
  apt-get -qq -o Dir::State::Lists="$sysroot/apt/lists" -o Dir::Cache="$sysroot/apt" \
    -o Debug::NoLocking=1 "$@" >&2
}

# unpack_packages PACKAGE...: with what they depend on and the system lacks.
unpack_packages() {
  say "Fetching $*"
  rm -rf "$sysroot"
  mkdir -p "$sysroot"/apt/{lists,archives}/partial
  private_apt update || say "Could not refresh every package list; going on with those at hand"
  private_apt install --yes --download-only --no-install-recommends "$@" ||
    fail "apt-get could not fetch the missing libraries" \
      "check the network; or set SHARDPRESS_FETCH=OFF if modules provide them; or have root install: $*"
  local file target
  for file in "$sysroot"/apt/archives/*.deb; do dpkg-deb --extract "$file" "$sysroot"; done
  find "$sysroot/usr" -name '*.pc' -type f -exec sed -i -E "s#(=|-I|-L)/usr#\\1$sysroot/usr#g" {} +
  # Some links lead to a library that the system has.
  while read -r file; do
    target=$(realpath -m "$file")
    [[ $target != "$sysroot"/* || -e $target ]] || ln -s "${target#"$sysroot"}" "$target"
  done < <(find "$sysroot/usr/lib" -name '*.so' -xtype l)
}

use_sysroot() {
  local triplet
  triplet=$(g++ -print-multiarch)
  export CMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH:+$CMAKE_PREFIX_PATH:}$sysroot/usr
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$sysroot/usr/lib/$triplet:$sysroot/lib/$triplet
  # Unlike the newer kind of search path, this also serves the fetched libraries' own needs.
  export LDFLAGS="${LDFLAGS:-} -Wl,--disable-new-dtags"
}

# The environment's libraries need its C++ runtime, which is newer than most sites' own.
use_environment() {
  [[ -d $1/conda-meta ]] || fail "SHARDPRESS_LIBRARIES is $1, which is no conda environment" \
    "make one with: micromamba create --prefix $1 --file $checkout/environment.yml"
  export PATH=$1/bin:$PATH
  export CMAKE_PREFIX_PATH=$1${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  export LDFLAGS="${LDFLAGS:-} -L$1/lib -Wl,-rpath,$1/lib"
  SHARDPRESS_FETCH=OFF
}

install_fetched_libraries() {
  local name path
  while read -r name _ path _; do
    [[ $(realpath -m "$path") != "$sysroot"/* ]] || install -D -m 644 "$path" "$prefix/lib/shardpress/$name"
  done < <(ldd "$build/bin/shardpress" | grep '=>')
}

[[ ${1:--} != -* ]] || fail "it needs a folder to install in" "run scripts/install.sh PREFIX [CMAKE_OPTION...]"
prefix=$(realpath -m "$1")
shift
if ! mkdir -p "$prefix" || [[ ! -w $prefix ]]; then
  fail "cannot write to $prefix" "give a folder of your own, such as ~/shardpress"
fi
[[ -z ${SHARDPRESS_LIBRARIES:-} ]] || use_environment "$(realpath -m "$SHARDPRESS_LIBRARIES")"
for tool in "${CXX:-c++}" cmake pkg-config mpicxx; do
  has_command "$tool" || fail "$tool is not on the PATH" "load the site's module for it, as with \`module load\`"
done

missing=()
if [[ ${SHARDPRESS_FETCH:-} != OFF ]] && has_command dpkg-query; then
  mapfile -t missing < <(missing_packages "${library_packages[@]}")
fi
if ((${#missing[@]} > 0)); then
  [[ $sysroot =~ ^[[:alnum:]/._+-]+$ ]] ||
    fail "pkg-config cannot use the path $sysroot" "set SHARDPRESS_BUILD to a folder with a plain name"
  unpack_packages "${missing[@]}"
  use_sysroot
fi

if has_command ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
cmake -S "$checkout" -B "$build" -DBUILD_TESTING=OFF "-DSHARDPRESS_CUDA=${SHARDPRESS_CUDA:-AUTO}" "$@" >&2
compile all
cmake --install "$build" --prefix "$prefix" --strip >/dev/null
install_fetched_libraries
say "Installed. Put $prefix/bin on the PATH"
