"""What NVRTC makes of the CUDA kernels: registers, spills, and the scan's instructions for each state update.

    python -m bench.scan_instructions [--store bench/results/compiled/scan.json]

These are static counts from machine code, not timings. They cover the whole loop over chunks (loads, softplus, the
gate, reductions, stores, and both sides of every branch in it), so they bound from above what a thread executes there.
Set-up before and after that loop is left out.
"""

import argparse
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import triton

from ckpd_fast.files import write_json
from ckpd_fast.ops.cuda import catalogue, compiler

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?);", re.MULTILINE)
_DTYPES = dict(zip(catalogue.ELEMENTS, ("float32", "float16", "bfloat16"), strict=True))


def dump(cubin, option):
    tool = triton.knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        # It finds nvdisasm on the PATH.
        environment = {"PATH": str(Path(tool).parent)}
        return subprocess.check_output([tool, option, file.name], text=True, env=environment, stderr=subprocess.PIPE)


def resources(cubin):
    usage = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", dump(cubin, "--dump-resource-usage"))}
    return {"registers": usage["REG"], "spill_bytes": usage["STACK"] + usage["LOCAL"]}


def loops(cubin):
    """The body of every loop, by its first and last address."""
    code = [(int(address, 16), line) for address, line in _INSTRUCTION.findall(dump(cubin, "--dump-sass"))]
    jumps = ((re.search(r"\bBRA\b.*0x([0-9a-f]+)", line), end) for end, line in code)
    spans = [(int(jump[1], 16), end) for jump, end in jumps if jump and int(jump[1], 16) < end]
    return {(start, end): [line for address, line in code if start <= address <= end] for start, end in spans}


def _chunk_loops(cubin, updates):
    """The instructions of a turn of each innermost loop that takes an exponential for each of a chunk's updates."""
    bodies, turns = loops(cubin), {}

    def inside(outer):
        return [span for span in bodies if span != outer and outer[0] <= span[0] and span[1] <= outer[1]]

    for span in sorted(bodies, key=lambda span: span[1] - span[0]):
        if not any(inner in turns for inner in inside(span)):
            # A loop within it, over a part of the states, repeats until all are done.
            parts = [bodies[inner] for inner in inside(span) if _exponentials(bodies[inner])]
            turn = bodies[span] + [line for part in parts for line in part * (updates // _exponentials(part) - 1)]
            if _exponentials(turn) >= updates:
                turns[span] = turn
    return list(turns.values())


def _exponentials(body):
    return sum("MUFU.EX2" in line for line in body)


def describe(kernel, architecture):
    cubin = compiler.machine_code(kernel.source(), architecture)
    name, _, element = (
        kernel.name.rpartition("_") if kernel.name.endswith(catalogue.ELEMENTS) else (kernel.name, "", "")
    )
    record = {"kernel": name, "dtype": _DTYPES.get(element, ""), "architecture": f"sm_{architecture}"} | resources(
        cubin
    )
    if kernel.steps:
        updates = kernel.channels * kernel.states * kernel.steps // kernel.threads
        bodies = _chunk_loops(cubin, updates)
        # Backward, a sweep comes before the reverse pass. Segments have a loop for the state and one for its gradient.
        if len(bodies) != (1 if "forward" in name else 2):
            raise RuntimeError(f"{kernel.name}: found {len(bodies)} loops over chunks")
        record["instructions_per_update"] = round(sum(map(len, bodies)) / updates, 2)
    return record


def count():
    """One record for each kernel, on sm_80 and on sm_90."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda case: describe(*case), product(catalogue.every_kernel(), (80, 90))))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", type=Path, metavar="FILE", help="write the counts there, as JSON")
    store, records = parser.parse_args().store, count()
    for record in records:
        print(*record.values(), sep="\t")
    if store:
        write_json(store, {"nvrtc": compiler.version(), "kernels": records})


if __name__ == "__main__":
    main()
