# shellcheck shell=bash
# Set-up shared by the scripts in this folder, which source it.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$(realpath -m "${SHARDPRESS_BUILD:-$checkout/build}")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shardpress
judge=$cache/judge
fetched_toolkit=$cache/cuda/toolkit

tool_packages=(g++ cmake make ninja-build pkg-config ccache libopenmpi-dev openmpi-bin)
library_packages=(
  libdnnl-dev libfmt-dev libcli11-dev nlohmann-json3-dev libpcre2-dev libutf8proc-dev libxxhash-dev
  libhdf5-dev libdeflate-dev libsentencepiece-dev libyaml-cpp-dev libzstd-dev zlib1g-dev
)
build_packages=("${tool_packages[@]}" "${library_packages[@]}" libgtest-dev libgmock-dev)

# The unit tests that can run on a GPU.
gpu_tests=(device_test runtime_test methods_test)

say() {
  printf '\n==> %s\n' "$*" >&2
}

# fail CAUSE REMEDY
fail() {
  printf '%s: error: %s\n  remedy: %s\n' "${0##*/}" "$1" "$2" >&2
  exit 1
}

has_command() {
  command -v "$1" >/dev/null
}

# alone NAME COMMAND...: for an install that another of these scripts may be making at the same time.
alone() {
  mkdir -p "$cache"
  {
    flock 9
    "${@:2}" 9>&-
  } 9>"$cache/$1.lock"
}

apt_get() {
  local sudo=()
  ((EUID == 0)) || sudo=(sudo)
  alone apt "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -q -o DPkg::Lock::Timeout=120 "$@" >&2
}

# Refreshes apt's lists, once. One unreachable source need not stop an install from the others.
update_package_lists() {
  [[ -z ${package_lists_updated:-} ]] || return 0
  apt_get update || say "Could not refresh every package list; going on with those at hand"
  package_lists_updated=yes
}

missing_packages() {
  local package
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status} ' "$package" 2>/dev/null) == installed* ]] || echo "$package"
  done
}

# install_packages PACKAGE...: installs those that are missing, and needs root only then.
install_packages() {
  if ! has_command dpkg-query; then
    say "This is not Debian or Ubuntu, so assuming that it has its equivalents of: $*"
    return
  fi
  local missing
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]} > 0)) || return 0

  local remedy="as root, run: apt-get update && apt-get install ${missing[*]}"
  if ((EUID != 0)) && ! has_command sudo; then
    fail "packages are missing, and without sudo only root can install them" "$remedy"
  fi
  say "Installing ${missing[*]}"
  update_package_lists
  apt_get install -y --no-install-recommends --no-remove "${missing[@]}" ||
    fail "apt-get could not install the missing packages" "check the network; then, $remedy"
}

# configure [CMAKE_OPTION...]: SHARDPRESS_CUDA=OFF in the environment leaves the CUDA module out.
configure() {
  install_packages "${build_packages[@]}"
  # The tests run the CUDA sources, with or without a GPU.
  [[ " $* " != *" -DBUILD_TESTING=ON "* ]] || alone toolkit prepare_toolkit
  if lacks_toolkit && [[ -d $fetched_toolkit ]]; then
    set -- "-DCUDAToolkit_ROOT=$fetched_toolkit" "$@"
  fi
  set -- "-DSHARDPRESS_CUDA=${SHARDPRESS_CUDA:-AUTO}" "$@"
  say "Configuring $build"
  # Unlike -G, the variable lets a folder keep the generator that it was made with.
  CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja} cmake -S "$checkout" -B "$build" "$@" >&2
}

# compile TARGET...
compile() {
  say "Building"
  cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "$@" >&2
}

# What gpu-check.sh runs and bundle.sh packs.
build_for_gpu_check() {
  configure -DBUILD_TESTING=ON -DSHARDPRESS_CUDA=ON
  compile shardpress shardpress_cuda "${gpu_tests[@]}"
}

# Lets mpirun start as root, and keeps the ranks' traffic in shared memory and on loopback.
use_local_mpi() {
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
  export OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo
}

# run_benchmark FILE ARGUMENT...: builds the program, and becomes that file of benchmarks/.
run_benchmark() {
  configure -DCMAKE_BUILD_TYPE=Release
  compile shardpress
  use_local_mpi
  PYTHONPATH=$checkout/scripts exec "$judge/bin/python" "$checkout/benchmarks/$1" "${@:2}"
}

# make_venv FOLDER: an empty environment with Python 3.11 or later, which the pins need.
make_venv() {
  install_packages ca-certificates
  python3 -c 'import ensurepip, venv' 2>/dev/null || install_packages python3 python3-venv
  if python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    python3 -m venv --clear "$1"
    return
  fi
  say "$(python3 --version) is too old; fetching a newer one with uv"
  python3 -m venv --clear "$cache/uv"
  "$cache/uv/bin/pip" install --quiet uv
  UV_PYTHON_INSTALL_DIR=$cache/python "$cache/uv/bin/uv" venv --clear --seed --python 3.12 "$1"
}

# pins NAME: the requirements that the folder of this name must hold.
pins() {
  grep -v '^#' "$checkout/requirements/$1.txt"
}

# is_current FOLDER: whether an install from today's pins ran to its end there.
is_current() {
  [[ -f $1/pins.txt && $(<"$1/pins.txt") == "$(pins "${1##*/}")" ]]
}

# install_pins VENV FOLDER [PIP_OPTION...]
install_pins() {
  local venv=$1 folder=$2 name=${2##*/}
  shift 2
  say "Installing requirements/$name.txt in $folder"
  "$venv/bin/python" -m pip install --quiet "$@" -r "$checkout/requirements/$name.txt" >&2 ||
    fail "pip could not install requirements/$name.txt" \
      "check the network and the free space under $cache, then run this again"
  pins "$name" >"$folder/pins.txt"
}

# prepare_venv FOLDER: reuses the environment, or makes it anew if its pins have changed.
prepare_venv() {
  if is_current "$1" && [[ -x $1/bin/python ]]; then
    return
  fi
  make_venv "$1"
  install_pins "$1" "$1"
}

# Whether a CUDA Toolkit is wanted, and is in none of the places where CMake looks for one.
lacks_toolkit() {
  [[ ${SHARDPRESS_CUDA:-} != OFF && -z ${CUDAToolkit_ROOT:-}${CUDA_PATH:-} ]] &&
    ! nvcc --version &>/dev/null && ! compgen -G '/usr/local/cuda*/bin/nvcc' >/dev/null
}

# Where there is no toolkit, makes one of NVIDIA's wheels.
prepare_toolkit() {
  lacks_toolkit || return 0
  local venv=$cache/cuda wheels library
  if is_current "$venv" && [[ -x $fetched_toolkit/bin/nvcc ]]; then
    return
  fi
  say "Found no nvcc, so fetching the CUDA Toolkit, 1.6 GB; SHARDPRESS_CUDA=OFF does without it"
  make_venv "$venv"
  install_pins "$venv" "$venv" --no-deps
  wheels=$(echo "$venv"/lib/python*/site-packages/nvidia)
  cp --recursive --link "$wheels"/nccl/{include,lib} "$wheels/cu13"
  # Wheels cannot hold links, which the linker and nvcc expect.
  for library in "$wheels"/cu13/lib/lib*.so.*; do
    ln -sf "${library##*/}" "${library%.so.*}.so"
  done
  ln -s lib "$wheels/cu13/lib64"
  mv "$wheels/cu13" "$fetched_toolkit"
}

# prepare_overlay NAME [PIP_OPTION...]: packages in a folder of the judge's environment, which take effect only there.
prepare_overlay() {
  is_current "$judge/$1" && return
  rm -rf "${judge:?}/$1"
  install_pins "$judge" "$judge/$1" --no-deps --target "$judge/$1" "${@:2}"
}

# The Python programs that tests and benchmarks compare us with: about 6 GB, most of it PyTorch.
prepare_judge() {
  prepare_venv "$judge"
  local peer
  for peer in wanda sparse torchao tiktoken gguf modelopt; do prepare_overlay "$peer-peer"; done
  # AutoGPTQ has no wheel for a later Python.
  prepare_overlay release-peer --only-binary :all: --python-version 3.11 --platform manylinux2014_x86_64
}

# llama.cpp's programs, about 1 GB. Without micromamba, the tests that need them are skipped.
prepare_llama_cpp() {
  local folder=$cache/llama.cpp
  is_current "$folder" && return
  if ! has_command micromamba; then
    say "Found no micromamba, which installs llama.cpp from conda-forge; going on without it"
    return
  fi
  say "Installing requirements/llama.cpp.txt in $folder"
  rm -rf "$folder"
  micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
    "$(pins llama.cpp)" >&2 ||
    fail "micromamba could not install llama.cpp" \
      "check the network and the free space under $cache, then run this again"
  pins llama.cpp >"$folder/pins.txt"
}

# The engines whose loaders judge our outputs on a CPU. Both use the judge's PyTorch.
prepare_vllm() {
  prepare_venv "$judge"
  prepare_overlay vllm
}

prepare_sglang() {
  prepare_vllm
  prepare_overlay sglang
}
