# shellcheck shell=bash
# The set-up that scripts/run, scripts/test and .ci/run share. Every step may be repeated.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# The tests run in other folders.
if [[ -n ${SWITCHGLU_REFERENCE:-} ]]; then
  SWITCHGLU_REFERENCE=$(realpath -e "$SWITCHGLU_REFERENCE")
fi

# Installs those of the Debian packages that are missing.
apt_install() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here, so these or their equivalents must be installed: $*" >&2
    return
  fi
  local package missing=() sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}"
}

pip_install() {
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

# The compiler, the C++ libraries, and .venv with the build's Python tools.
prepare() {
  apt_install ca-certificates cmake g++ libfmt-dev libgmock-dev libgtest-dev ninja-build \
    nlohmann-json3-dev python3-dev python3-venv
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  pip_install "pip>=23.1" "scikit-build-core>=0.10" "nanobind>=2.5"
}

# Prints the CUDA architectures, as CMake lists them, that nvcc can build for this machine's GPUs.
# It says why it leaves a GPU out.
gpu_architectures() {
  local card known newest release chosen=()
  [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]] || return 0
  if ! command -v nvcc >/dev/null; then
    echo "There is a GPU but no nvcc: install the CUDA toolkit to use it." >&2
    return
  fi
  release=$(nvcc --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
  if ((release < 12)); then
    echo "nvcc is from CUDA $release: install CUDA 12 or later to use the GPU." >&2
    return
  fi
  if [[ -n ${CUDAARCHS:-} ]]; then
    echo "$CUDAARCHS"
    return
  fi

  known=$(nvcc --list-gpu-arch | sed -n 's/^compute_\([0-9]*\)$/\1/p' | sort -n)
  while read -r card; do
    if [[ ! $card =~ ^[0-9]+$ ]]; then
      echo "nvidia-smi does not tell a GPU's compute capability: set CUDAARCHS to use it." >&2
    elif ((card < 80)); then
      echo "The GPU of sm_$card is not used: the kernels need sm_80 or later." >&2
    else
      newest=$(awk -v card="$card" '$1 <= card { found = $1 } END { print found }' <<<"$known")
      if ((newest == card)); then
        chosen+=("$card")
      else
        echo "nvcc does not know sm_$card, so the driver will compile sm_$newest's PTX for it." >&2
        chosen+=("$newest")
      fi
    fi
  done < <(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -d . | sort -u)
  printf '%s\n' "${chosen[@]}" | sort -nu | paste -sd ';'
}

# Builds the library into $build and installs the package $1, such as ".[test]", in .venv.
# SWITCHGLU_CUDA=ON or OFF overrides the choice of CUDA, and CUDAARCHS that of architectures.
install_package() {
  local architectures='' cuda=OFF settings=()
  [[ -d /usr/local/cuda/bin ]] && PATH=$PATH:/usr/local/cuda/bin
  [[ ${SWITCHGLU_CUDA:-} == OFF ]] || architectures=$(gpu_architectures)
  [[ -z $architectures ]] || cuda=ON
  cuda=${SWITCHGLU_CUDA:-$cuda}
  # CMake reads CUDAARCHS only in a new build folder, so the choice is passed every time.
  architectures=${CUDAARCHS:-$architectures}
  if [[ $cuda != OFF && -n $architectures ]]; then
    settings=(--config-settings=cmake.define.CMAKE_CUDA_ARCHITECTURES="$architectures")
  fi

  build=$root/build/dev-cuda-${cuda,,}
  [[ -d $build ]] || echo "Building switchglu with CUDA $cuda. The first time takes minutes." >&2
  (cd "$root" && pip_install --no-build-isolation --editable "$1" \
    --config-settings=build-dir="$build" \
    --config-settings=cmake.define.SWITCHGLU_CUDA="$cuda" \
    --config-settings=cmake.define.SWITCHGLU_TESTS=ON "${settings[@]}")
}
