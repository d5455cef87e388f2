#!/usr/bin/env bash
# Adds busybox, the specimen and their libraries to a guest's /image, and packs that as /srv/image.tar for an engine to import.
set -euo pipefail

install -D -t /image/bin /usr/bin/busybox /srv/specimen
for tool in $(busybox --list | grep -vx busybox); do
  ln -s busybox "/image/bin/$tool"
done
for library in $(ldd /usr/bin/busybox /srv/specimen | grep -o '/[^ ]*lib[^ ]*'); do
  install -D "$library" "/image$library"
done
tar -C /image -cf /srv/image.tar .
