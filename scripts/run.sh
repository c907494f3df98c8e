#!/usr/bin/env bash
# Sets everything up in .venv, then runs `python -m flashattn_ext` with these arguments.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/prepare.sh

prepare .
exec python -m flashattn_ext "$@"
