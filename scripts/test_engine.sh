#!/usr/bin/env bash
# Tests a plugin inside its engine: test_engine.sh vllm|sglang [arguments for pytest]
#
# Run it in the environment that scripts/test.sh makes. The engine pins a torch of its own, and needs
# several GB of GPU libraries. So only the packages that the tests import go into .engines/, and they
# run on the torch that is there. They also need Triton, which a CUDA build of torch brings.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

engine=${1:?"Name the engine: vllm or sglang."}
shift
requirements=tests/engines/requirements-$engine.txt
packages=$PWD/.engines/$engine

if ! cmp --silent "$requirements" "$packages/requirements.txt"; then
  rm -rf "$packages"
  python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
    --target "$packages" --requirement "$requirements"
  cp "$requirements" "$packages/requirements.txt"
fi
unset PYTHONDONTWRITEBYTECODE # or every run compiles the engine anew
PYTHONPATH=$packages exec python -m pytest "tests/engines/test_$engine.py" "$@"
