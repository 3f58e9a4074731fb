#!/usr/bin/env bash
# Builds with a Python that already has torch, runs the Vulkan tests, and prints the GPU comparison.
#
# It downloads nothing. For an offline machine, first gather the few other packages elsewhere:
#   tools/gpu_report.sh --gather 3.12     (that machine's Python version; fills build/wheels)
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(-r requirements-build.txt pyparsing pytest pluggy iniconfig packaging pygments hypothesis
  sortedcontainers attrs tqdm)
if [ "${1:-}" = --gather ]; then
  exec python3 -m pip download --quiet --no-deps --only-binary=:all: --python-version "$2" \
    --dest build/wheels "${packages[@]}"
fi

python=${1:-python3}
export PYTHONPATH=$PWD/build/packages PATH=$PWD/build/packages/bin:$PATH
if [ -d build/wheels ] && [ ! -d build/packages ]; then
  "$python" -m pip install --quiet --no-deps --no-index --target build/packages build/wheels/*.whl
fi
"$python" setup.py --quiet build_ext --inplace
"$python" -m flash_ext
status=0
FLASH_EXT_REQUIRE_VULKAN=1 "$python" -m pytest -q -m vulkan --ignore tests/huggingface \
  --ignore tests/vulkan/test_models.py --ignore tests/vulkan/test_trainer.py || status=$?
"$python" -m bench gpu
exit $status
