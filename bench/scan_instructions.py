"""What the compiler made of the CUDA scan: registers, spills and instructions for each state update.

    python -m bench.scan_instructions [--store bench/results/compiled/scan.json]

These are static counts from the installed library's machine code, not timings. They cover the whole loop over chunks
(loads, softplus, reductions, stores, and both sides of every branch in it), so they bound from above what a thread
executes there. Set-up before and after that loop, once for each tile, is left out.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

import triton

from ckpd_fast.ops.bridges import libraries

_KERNEL = re.compile(r"scan_(forward|backward)I\w*?ShapeI((?:Li\d+E)+)EE?(f|6__half|13__nv_bfloat16)E")
_DTYPES = {"f": "float32", "6__half": "float16", "13__nv_bfloat16": "bfloat16"}
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?);", re.MULTILINE)


def _sections(library, option, heading):
    """(architecture, mangled name, text) for each kernel in one of cuobjdump's listings."""
    tool = triton.knobs.nvidia.cuobjdump.path
    environment = {"PATH": str(Path(tool).parent)}  # where it finds nvdisasm
    listing = subprocess.run([tool, option, library], check=True, capture_output=True, text=True, env=environment)
    for binary in listing.stdout.split("arch = ")[1:]:
        for section in binary.split(heading)[1:]:
            yield binary.split()[0], section.split()[0].rstrip(":"), section


def resources(library):
    """{(architecture, mangled name): (registers, bytes of stack and local memory)} for every kernel."""
    found = {}
    for architecture, name, text in _sections(library, "--dump-resource-usage", "Function "):
        usage = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", text)}
        found[architecture, name] = usage["REG"], usage["STACK"] + usage["LOCAL"]
    return found


def _chunk_loops(text, updates):
    """The bodies of the innermost loops that take an exponential for each of a chunk's state updates."""
    code = [(int(address, 16), instruction) for address, instruction in _INSTRUCTION.findall(text)]
    loops = {}
    for end, instruction in code:
        if (jump := re.search(r"\bBRA\b.*0x([0-9a-f]+)", instruction)) and (start := int(jump[1], 16)) < end:
            body = [line for address, line in code if start <= address <= end]
            if _exponentials(body) >= updates:
                loops[start, end] = body
    return [
        body
        for (start, end), body in loops.items()
        if not any(start <= first and last <= end and (first, last) != (start, end) for first, last in loops)
    ]


def _exponentials(body):
    return sum("MUFU.EX2" in line for line in body)


def count(library):
    """One record for each scan kernel and architecture."""
    usage, records = resources(library), []
    for architecture, name, text in _sections(library, "--dump-sass", "Function : "):
        if not (kernel := _KERNEL.search(name)):
            continue
        patch_channels, patch_states, _, state_threads, steps, _ = map(int, re.findall(r"\d+", kernel[2]))
        updates = patch_channels * patch_states * steps
        loops = _chunk_loops(text, updates)
        if len(loops) != (1 if kernel[1] == "forward" else 2):  # backward: the checkpoint sweep, then the reverse one
            raise RuntimeError(f"{name}: found {len(loops)} loops over chunks")
        registers, spilled = usage[architecture, name]
        records.append(
            {
                "pass": kernel[1],
                "tile_states": patch_states * state_threads,
                "dtype": _DTYPES[kernel[3]],
                "architecture": architecture,
                "registers": registers,
                "spill_bytes": spilled,
                "instructions_per_update": round(sum(map(len, loops)) / updates, 2),
                "exponentials_per_update": round(sum(map(_exponentials, loops)) / updates, 2),
            }
        )
    return sorted(records, key=lambda record: tuple(record.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--library", type=Path, default=libraries.locate("cuda"), help="default: the installed one")
    parser.add_argument("--store", type=Path, metavar="FILE", help="write the counts there, as JSON")
    arguments = parser.parse_args()
    if arguments.library is None:
        parser.error("the CUDA library is not installed; reinstall with nvcc on the PATH")
    records = count(arguments.library)
    print(*records[0], sep="  ")
    for record in records:
        print(*(f"{value:<{len(key) + 1}}" for key, value in record.items()))
    if arguments.store:
        compiler = re.search(rb"release [\d.]+, V([\d.]+)", arguments.library.read_bytes())
        stored = {"format_version": 1, "nvcc": compiler and compiler[1].decode(), "kernels": records}
        arguments.store.parent.mkdir(parents=True, exist_ok=True)
        arguments.store.write_text(json.dumps(stored, indent=1) + "\n")


if __name__ == "__main__":
    main()
