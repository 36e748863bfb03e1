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

# Builds the library into $build and installs the package $1, such as ".[test]", in .venv.
# SWITCHGLU_CUDA=ON or OFF overrides the choice of CUDA, and CUDAARCHS that of architectures.
install_package() {
  local has_gpu=false cuda=OFF
  [[ -d /usr/local/cuda/bin ]] && PATH=$PATH:/usr/local/cuda/bin
  [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]] && has_gpu=true
  if $has_gpu && command -v nvcc >/dev/null; then
    cuda=ON
  elif $has_gpu; then
    echo "There is a GPU but no nvcc: install the CUDA toolkit to use it." >&2
  fi
  cuda=${SWITCHGLU_CUDA:-$cuda}
  if $has_gpu && [[ -z ${CUDAARCHS:-} ]]; then
    # CMake understands "native" only from release 3.24.
    CUDAARCHS=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader |
      tr -d . | sort -u | paste -sd ';')
    export CUDAARCHS
  fi

  build=$root/build/dev-cuda-${cuda,,}
  [[ -d $build ]] || echo "Building switchglu with CUDA $cuda. The first time takes minutes." >&2
  (cd "$root" && pip_install --no-build-isolation --editable "$1" \
    --config-settings=build-dir="$build" \
    --config-settings=cmake.define.SWITCHGLU_CUDA="$cuda" \
    --config-settings=cmake.define.SWITCHGLU_TESTS=ON)
}
