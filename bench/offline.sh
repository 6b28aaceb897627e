#!/usr/bin/env bash
# The GPU tests and all benchmarks from a bare checkout, with the Python at hand and no network, inside 8 minutes.
# Without a GPU this is a rehearsal: the ops' tests and the quick benchmarks on the CPU.
# Results go to $RESULTS after every case, so a run that is stopped keeps what it had.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
results=${RESULTS:-bench/results}
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

build=$(mktemp -d)
trap 'rm -rf "$build" ckpd_fast/lib' EXIT
if capability=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())' 2>/dev/null); then
    native=-DCMAKE_CUDA_ARCHITECTURES=$capability tests=(tests -m gpu) form=()
else
    native=-DCKPD_CUDA=OFF tests=(tests/ops -k "not test_triton") form=(--quick) results=${RESULTS:-runs/rehearsal}
fi
cmake -S csrc -B "$build" -DCMAKE_BUILD_TYPE=Release "$native" && cmake --build "$build" --parallel 8 \
    && cmake --install "$build" --prefix . || exit

status=0
# stage DEADLINE ARGUMENTS: pytest, stopped when the script is that many seconds old.
stage() {
    local left=$(($1 - SECONDS))
    timeout --kill-after=5 $((left > 1 ? left : 1)) \
        "$python" -m pytest -q --tb=short --continue-on-collection-errors "${@:2}" || status=1
}
stage 170 "${tests[@]}"
stage 220 tests/ops -k test_triton  # these run on whichever device is there, so they carry no mark
stage 470 bench/test_{covariance,scan,adapter,decomposition,session}.py "${form[@]}" --store "$results"
exit $status
