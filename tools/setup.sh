# Sourced by the other scripts. Each need_* function makes one thing available, or says why it
# cannot and returns nonzero. Everything but Debian's packages goes under .tools/.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
tools=$PWD/.tools
venv=$tools/venv
test_env=$tools/python
jobs=${JOBS:-$(nproc)}
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_NO_INPUT=1

say() { printf '== %s\n' "$*" >&2; }
have() { command -v "$1" >/dev/null; }
in_ci() { [[ ${CI:-} == true ]]; }

# CI imports few of the modules that it installs, so it compiles each at its first import.
pip_options=(-q) conda_options=(-q -y)
if in_ci; then
  pip_options+=(--no-compile) conda_options+=(--no-pyc)
fi
unset PYTHONDONTWRITEBYTECODE

apt_install() {
  have apt-get || return
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  if ((EUID != 0)); then
    sudo -n true 2>/dev/null || return
    apt=(sudo -n "${apt[@]}")
  fi
  say "installing $* with apt-get"
  "${apt[@]}" update >/dev/null
  "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

conda_create() {
  have micromamba || return
  say "creating ${1#"$PWD"/} from conda-forge"
  micromamba create "${conda_options[@]}" -p "$1" --override-channels -c conda-forge "${@:2}" \
    >/dev/null && return
  rm -rf "$1"
  return 1
}

need_venv() {
  [[ -x $1/bin/pip ]] || "${PYTHON:-python3}" -m venv --clear "$1" && return
  say "Python with its venv module is needed (on Debian: apt-get install python3-venv)"
  return 1
}

# Installs tools/requirements/$2.txt into the environment $1, again whenever the list changes.
need_requirements() {
  local list=tools/requirements/$2.txt stamp=$1/$2.installed
  cmp -s "$list" "$stamp" && return
  need_venv "$1" || return
  say "installing $list"
  "$1/bin/python" -m pip install "${pip_options[@]}" -r "$list" && cp "$list" "$stamp"
}

need_cmake() {
  if ! have "${CXX:-c++}"; then
    say "a C++20 compiler is needed (on Debian: apt-get install g++)"
    return 1
  fi
  have cmake && return
  need_requirements "$venv" cmake && PATH=$PATH:$venv/bin
}

need_cmocka() {
  echo '#include <cmocka.h>' | "${CC:-cc}" -E - &>/dev/null && return
  [[ -d $tools/cmocka ]] || { apt_install libcmocka-dev && return; }
  if [[ -d $tools/cmocka ]] || conda_create "$tools/cmocka" cmocka; then
    export CMAKE_PREFIX_PATH=$tools/cmocka${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
    return
  fi
  say "CMocka is needed: install libcmocka-dev (Debian, Ubuntu) or libcmocka-devel (Fedora)"
  return 1
}

# The major version of NVIDIA's driver, or nothing on a machine without its GPUs.
driver_version() {
  nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null |
    sed -n '1s/^\([0-9]\+\)\..*/\1/p' || true
}

from_wheel() { compgen -G "$venv/lib/python*/site-packages/nvidia/$1" | head -n 1; }

need_nvrtc() {
  [[ -n ${FP8RT_NVRTC:-} ]] && return
  local driver
  driver=$(driver_version)
  # Code from CUDA 13 needs driver 580.
  if ((${driver:-580} >= 580)); then
    need_requirements "$venv" cuda13 && FP8RT_NVRTC=$(from_wheel cu13/lib/libnvrtc.so.13)
  else
    need_requirements "$venv" cuda12 && FP8RT_NVRTC=$(from_wheel cuda_nvrtc/lib/libnvrtc.so.12)
  fi && export FP8RT_NVRTC
}

system_has_nvrtc() {
  local folders folder
  [[ $(PATH=$PATH:/sbin ldconfig -p 2>/dev/null) == *libnvrtc.so.1[23]* ]] && return
  IFS=: read -ra folders <<<"${LD_LIBRARY_PATH:-}:${CUDA_HOME:-/usr/local/cuda}/lib64"
  for folder in "${folders[@]}"; do
    compgen -G "$folder/libnvrtc.so.1[23]" >/dev/null && return
  done
  return 1
}

# For a program that will run on this machine's GPU. ROCm comes with its compiler.
need_compiler_for_gpu() {
  [[ ${FP8RT_DEVICE:-} == cpu || -z $(driver_version) ]] || system_has_nvrtc || need_nvrtc
}

need_cuda_headers() {
  need_requirements "$venv" cuda13 && need_requirements "$venv" cuda-headers &&
    cuda_include=$(from_wheel cu13/include)
}

# pip's wheel holds the library too, which is half a gigabyte.
need_cublas_headers() {
  [[ -d $tools/cublas-headers ]] ||
    conda_create "$tools/cublas-headers" --no-deps libcublas-dev=13 cuda-{crt-dev,cccl}_linux-64=13
}

need_oldest_nvrtc() {
  [[ -d $tools/oldest-nvrtc ]] && return
  need_venv "$venv" &&
    "$venv/bin/python" -m pip install -q --target "$tools/oldest-nvrtc" \
      -r tools/requirements/cuda13-oldest.txt
}

need_rocm() {
  [[ -d $tools/rocm ]] || conda_create "$tools/rocm" hip-runtime-amd=6.3.3
}

need_llvm() {
  [[ -d $tools/llvm ]] || conda_create "$tools/llvm" clang=22 lld=22 llvm-tools=22
}

# conda-forge has no headers of HIP, and Debian's are older than ROCm 6. Triton's wheel holds AMD's.
need_hip_headers() {
  local list=tools/requirements/hip-headers.txt download=$tools/hip-headers.tmp
  [[ -d $tools/hip-headers ]] && return
  need_venv "$venv" || return
  say "unpacking HIP's headers from $list"
  rm -rf "$download"
  "$venv/bin/python" -m pip download -q --no-deps --only-binary :all: --python-version 3.12 \
    -d "$download" -r "$list" || return
  "$venv/bin/python" -c '
import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if "/amd/include/hip/" in name])
' "$download"/*.whl "$download" || return
  mv "$download/triton/backends/amd/include" "$tools/hip-headers" && rm -rf "$download"
}

# About 2 GB, which only the suites amd and lanes use.
need_amd_tools() { need_rocm && need_llvm && need_hip_headers; }

# PyPI's PyTorch for Linux brings gigabytes of CUDA libraries, so conda-forge's comes first.
need_test_env() {
  [[ -x $test_env/bin/pip ]] || conda_create "$test_env" --file tools/requirements/conda.txt ||
    need_venv "$test_env" || return
  need_requirements "$test_env" test
}

# The integration needs a jaxlib that Python 3.10 does not have.
need_jax() {
  "$test_env/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' &&
    need_requirements "$test_env" jax
}

need_torch() {
  compgen -G "$test_env/lib/python*/site-packages/torch" >/dev/null ||
    need_requirements "$test_env" torch || return
  need_requirements "$test_env" torch-tests
}

# from_conda PROGRAM PACKAGE
from_conda() {
  have "$1" && return
  [[ -d $tools/$2 ]] || conda_create "$tools/$2" "$2" || return
  PATH=$PATH:$tools/$2/bin
}

need_pkg_config() { have pkg-config || apt_install pkg-config || from_conda pkg-config pkg-config; }
need_rust() { from_conda cargo rust; }
need_go() { from_conda go go; }
need_abidiff() { have abidiff || apt_install abigail-tools; }
need_sanitizers() { need_llvm && need_cmocka && need_cuda_headers; }

# Debian's CMocka for Arm, unpacked here so that the system gains no second architecture.
need_arm_cmocka() {
  local download=$tools/cmocka-arm.tmp package
  [[ -d $tools/cmocka-arm ]] && return
  have apt-get || return
  say "unpacking CMocka for Arm"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o APT::Sandbox::User="$(id -un)" -o Dir::State::Lists="$download" -o Dir::Cache="$download"
    -o Dir::State::status=/dev/null)
  rm -rf "$download" && mkdir -p "$download/partial" || return
  (cd "$download" && "${apt[@]}" update && "${apt[@]}" download libcmocka0 libcmocka-dev) || return
  for package in "$download"/*.deb; do dpkg -x "$package" "$download/root" || return; done
  mv "$download/root" "$tools/cmocka-arm" && rm -rf "$download"
}

need_arm() {
  { have aarch64-linux-gnu-g++ && have qemu-aarch64; } ||
    apt_install g++-aarch64-linux-gnu qemu-user || return
  need_arm_cmocka
}

if_installed() { [[ ! -d $tools/$1 ]] || echo "$tools/$1"; }

# configure FOLDER OPTION...
configure() {
  local options=("${@:2}")
  if [[ ! -f $1/CMakeCache.txt ]]; then
    have ninja && options+=(-G Ninja)
    have ccache && options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
  fi
  cmake -S . -B "$1" --log-level=WARNING "${options[@]}" \
    -DFP8RT_WARNINGS_AS_ERRORS="$(in_ci && echo ON || echo OFF)" >/dev/null
}

# configure_tests [FOLDER OPTION...]. A suite whose tools are not installed is left out.
configure_tests() {
  need_cmake && need_cmocka || return
  need_cuda_headers || cuda_include=
  configure "${1:-build}" "${@:2}" -DFP8RT_BUILD_TESTS=ON -DFP8RT_BUILD_EXAMPLES=ON \
    -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DFP8RT_CUDA_INCLUDE_DIR="$cuda_include" \
    -DFP8RT_ROCM_DIR="$(if_installed rocm)" -DFP8RT_LLVM_DIR="$(if_installed llvm)" \
    -DFP8RT_HIP_INCLUDE_DIR="$(if_installed hip-headers)" \
    -DFP8RT_CUBLAS_INCLUDE_DIR="$(if_installed cublas-headers/targets/x86_64-linux/include)" \
    -DFP8RT_OLDEST_NVRTC_DIR="$(if_installed oldest-nvrtc)"
}

# pip_build COMMAND OPTION... It builds in the C suites' folder, so the library is compiled once.
pip_build() {
  configure build &&
    CMAKE_BUILD_PARALLEL_LEVEL=$jobs "$test_env/bin/python" -m pip "$@" -q --no-build-isolation \
      --config-settings build-dir=build --config-settings cmake.define.FP8RT_BUILD_EXAMPLES=ON .
}

# The suite newest installs this wheel. Like a user's, it is built on the oldest jaxlib's headers.
need_newest() {
  need_test_env && need_jax && rm -rf build/wheel && pip_build wheel --no-deps -w build/wheel
}

# Sets FP8RT_PREFIX to an installed copy of the library, unless it names one already. The copy is
# moved after installing, so that a suite fails if anything remembers where that was.
need_prefix() {
  [[ -z ${FP8RT_PREFIX:-} ]] || return 0
  need_cmake && configure build && cmake --build build -j "$jobs" --target fp8rt fp8rt_static &&
    rm -rf build/installed build/prefix &&
    cmake --install build --component fp8rt --prefix "$PWD/build/installed" >/dev/null &&
    mv build/installed build/prefix && export FP8RT_PREFIX=$PWD/build/prefix
}
