#!/bin/sh
set -eu
wanted="$SKYHOOK_DIR/configmaps/sysctl.conf" target=/etc/sysctl.d/90-moorage.conf
case "$1" in
  write) install -D -m 644 "$wanted" "$target" ;;
  compare) cmp "$wanted" "$target" ;;
  remove) rm -f "$target" ;;
  absent) test ! -e "$target" ;;
esac
