# Sourced by run.sh and test.sh. Installs this checkout into .venv, and leaves that active.
# A second run compiles only what changed.
#
#   PYTHON               the interpreter that makes .venv (default: python3)
#   FLASHATTN_EXT_TORCH  the torch to install, as pip takes it (default: torch>=2.11)

step() { echo "== $*" >&2; }

pip_install() { python -m pip install --quiet --disable-pip-version-check "$@"; }

enter_venv() {
  if [[ ! -x .venv/bin/pip ]]; then
    step "Making .venv"
    "${PYTHON:-python3}" -m venv .venv
  fi
  source .venv/bin/activate
}

install_build_tools() {
  step "Installing torch and the build tools (several GB, the first time)"
  pip_install "${FLASHATTN_EXT_TORCH:-torch>=2.11}" numpy "setuptools>=77" "ninja>=1.11"
  # Only the headers are needed, and the wheel's dependencies can clash with torch's.
  pip_install --no-deps -r third_party/cutlass/requirements.txt
}

# For a machine with a GPU and no toolkit. NVIDIA's wheels hold a whole nvcc from CUDA 13 on.
install_nvcc_if_missing() {
  if [[ -n ${CUDA_HOME:-}${CUDA_PATH:-} || -x /usr/local/cuda/bin/nvcc ]] || hash nvcc 2>/dev/null
  then
    return
  fi
  local version
  version=$(python -c 'import torch; print(torch.version.cuda if torch.cuda.is_available() else 0)')
  if ((${version%.*} >= 13)); then
    step "Installing nvcc $version"
    pip_install "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==$version.*"
    CUDA_HOME=$(python -c 'import site; print(site.getsitepackages()[0])')/nvidia/cu${version%.*}
    export CUDA_HOME
  fi
}

# prepare <what pip installs, such as ".[test]">
prepare() {
  enter_venv
  install_build_tools
  install_nvcc_if_missing
  step "Building"
  # pip would hide the progress. It builds in the same folder, and so finds the work done.
  python setup.py --quiet build_ext --inplace
  pip_install --no-build-isolation --editable "$1"
}
