#!/usr/bin/env bash
# Sets everything up in .venv, then runs pytest with these arguments.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/prepare.sh

prepare ".[test]"
# Each process holds a CUDA context, so a small GPU has room for only a few.
exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup "$@"
