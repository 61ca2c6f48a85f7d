#!/bin/sh
# Builds HEAD from cold in two folders, one with a space in its path, and compares the wheels.
# Arguments go to make: check_reproducible.sh CUDA=cu130
set -eu
root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for folder in "first" "second one/deeper"; do
  git clone --quiet "$root" "$scratch/$folder"
  make -C "$scratch/$folder" wheel "$@"
done
sha256sum "$scratch/first"/dist/*.whl "$scratch/second one/deeper"/dist/*.whl
cmp "$scratch/first"/dist/*.whl "$scratch/second one/deeper"/dist/*.whl
echo "The wheels are identical."
