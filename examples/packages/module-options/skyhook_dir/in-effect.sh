#!/bin/sh
# Fails if a module that was given options has not been loaded since the reboot.
set -eu
awk '$1 == "options" { gsub("-", "_", $2); print $2 }' "$SKYHOOK_DIR/configmaps/options.conf" | while read -r module; do
  [ -d "/sys/module/$module" ] || { echo "the module $module is not loaded" >&2; exit 1; }
done
