#!/bin/sh
# Fails unless the kernel has every value in the file.
set -euf
grep -v '^[[:space:]]*\([#;]\|$\)' "$SKYHOOK_DIR/configmaps/sysctl.conf" | while IFS='=' read -r key wanted; do
  actual="$(cat "/proc/sys/$(echo $key | tr . /)")"
  [ "$(echo $actual)" = "$(echo $wanted)" ] || { echo "$key is $actual, not $wanted" >&2; exit 1; }
done
