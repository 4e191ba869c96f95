#!/bin/sh
# Installs dlhub beside this file, with no network, then runs the GPU tests and benchmarks.
# PYTHON names the interpreter. Arguments go to pytest. Remove *.txt to start afresh.
set -eu
cd "$(dirname "$0")"
python=${PYTHON:-python3}
export PYTHONPATH="$PWD/site:$PWD/tests${PYTHONPATH:+:$PYTHONPATH}"
export DLHUB_GPU_KERNELS="$PWD/kernels"
export XLA_PYTHON_CLIENT_PREALLOCATE=false

install() { "$python" -m pip install --quiet --no-index --no-deps --target site "$@"; }
if [ ! -d site/dlhub ]; then
  tar -xzf kernels.tar.gz
  install --find-links wheels --requirement wheels/requirements.txt
  install --no-build-isolation ./source
fi

# A case that hangs or crashes ends its process, and the next one goes on after it.
against_torch() {
  table=$1
  shift
  touch "$table"
  until grep -q "^| Geometric mean" "$table"; do
    before=$(wc -c < "$table")
    "$python" -m benchmarks.gpu_torch --resume "$table" "$@" || true
    [ "$(wc -c < "$table")" -gt "$before" ] || break
  done
}
is_whole() { grep -q "^| Geometric mean" "$1" && ! grep -q -F "**fails**" "$1"; }

# Values and timings come first, and what takes torch longest comes last.
"$python" -m dlhub | tee machine.txt
against_torch eager.txt

count() { grep -c -E "^($1) " results.txt || true; }
touch results.txt
# A test that hangs or crashes ends its process, and the next one goes on after it.
until grep -q "^ALL TRIED" results.txt; do
  before=$(count STARTED)
  "$python" -m pytest -q --tb=short -p support.resuming -m gpu tests "$@" || true
  [ "$(count STARTED)" -gt "$before" ] || break
done
echo "$(count PASSED) of $(count STARTED) tests passed. See $PWD/results.txt"

timeout 300 "$python" -u -m benchmarks gpu 2>&1 | tee benchmarks.txt
against_torch compiled.txt --compile
grep -q "^ALL TRIED" results.txt && [ "$(count PASSED)" -eq "$(count STARTED)" ] &&
  [ "$(count FAILED)" -eq 0 ] && is_whole eager.txt && is_whole compiled.txt
