#!/usr/bin/env bash
# Checks format, lint and types, with the tools on PATH. CI's versions are in .ci/requirements.txt.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

status=0
ruff check || status=1
ruff format --check || status=1
git ls-files -z --cached --others --exclude-standard '*.c' '*.cpp' '*.cu' '*.cuh' '*.h' |
  xargs -0 clang-format --dry-run -Werror || status=1
mypy || status=1
exit $status
