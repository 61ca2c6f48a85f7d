#!/bin/sh
# Runs inside the image, as any user: check_image.sh [MODEL]
set -eu
fail() { echo "check_image: $1" >&2 && exit 1; }

[ "$(id -u)" != 0 ] || fail "running as root"
for tool in cc gcc c++ clang nvcc ptxas; do
  if command -v "$tool"; then fail "the image has $tool"; fi
done
if python3 -c 'import triton' 2>/dev/null; then fail "the image has Triton"; fi
sgl-prebuilt verify
sgl-prebuilt doctor
sgl-prebuilt generate --model "${1:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
  --prompt "What is the capital of France?" --max-new-tokens 16 | grep Paris
