#!/usr/bin/env bash
# Builds a wheel into the given folder, with a line for each compiled file. Shows all if it fails.
set -euo pipefail
log=$1.log
mkdir -p "$1"

pip wheel --verbose --no-build-isolation --no-deps --wheel-dir "$1" . 2>&1 | tee "$log" |
  sed --unbuffered -nE \
    -e '/Building wheel/,$ s/^ *(fused_ops: .*)/\1/p' \
    -e 's|^ *(\[[0-9]+/[0-9]+\]).* -c [^ ]*(csrc/[^ ]+).*|\1 \2|p' ||
  { cat "$log" >&2; exit 1; }
