"""Compiles the Triton kernels for sm_80 and sm_90 without a GPU, as the launchers would, and reports what came out.

python -m bench.triton_figures [--store bench/results/compiled/triton.json]
"""

import argparse
import re
from pathlib import Path
from unittest.mock import Mock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.scan_instructions import loops, resources
from ckpd_fast.files import write_json
from ckpd_fast.kernels import adapter, covariance, spectrum


def launches():
    """The launchers' calls at ViT-B's shapes, by name."""
    for dtype in (torch.float32, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        x, wide = torch.zeros(60 * 197, 768, dtype=dtype), torch.zeros(60 * 197, 3072, dtype=dtype)
        square, cross, sumsq = torch.zeros(768, 768), torch.zeros(768, 3072), torch.zeros(())
        layer = torch.zeros(3072, 768), torch.zeros(3072, 128), torch.zeros(128, 768), torch.zeros(3072)
        yield f"XᵀX, {name}", covariance.accumulate, (square, None, x, x, None)
        yield f"YᵀX, {name}", covariance.accumulate, (cross, sumsq, x, wide, None)
        yield f"W' + BA, {name}", adapter.merge, (*layer[:3], dtype)
        yield f"few tokens, {name}", adapter.fused, (x[:16], *layer)
    yield "W + BA − B₀A₀", adapter.merge, (*layer[:3], dtype, layer[1:3])
    yield "few tokens, with B₀ and A₀", adapter.fused, (x[:16], *layer, layer[1:3])
    yield "eigenvalues", spectrum.eigenvalues, (torch.zeros(2, 768, 768, dtype=torch.float64),)
    narrow = layer[0], torch.zeros(3072, 64), torch.zeros(64, 768), layer[3]
    yield "more tokens, rank 64", adapter.fused, (x[:512], *narrow)
    yield "XᵀX, scaled bfloat16", covariance.accumulate, (square, None, x, x, torch.ones(60))
    yield (
        "few tokens, rank 256",
        adapter.fused,
        (x[:16], layer[0], torch.zeros(3072, 256), torch.zeros(256, 768), None),
    )


def compile_for(architecture):
    # Kernels are cached by device number, so each architecture poses as another device.
    driver = Mock(
        get_current_device=lambda: architecture, get_current_target=lambda: GPUTarget("cuda", architecture, 32)
    )
    triton.runtime.driver.set_active(driver)
    compiled, records = [], []

    def compile_only(kernel, grid):
        return lambda *args, **kwargs: compiled.append(kernel.warmup(*args, grid=grid, **kwargs))

    with patch.object(triton.runtime.JITFunction, "__getitem__", compile_only):
        for case, launcher, arguments in launches():
            launcher(*arguments)
            records += [{"case": case, "architecture": f"sm_{architecture}", **describe(k)} for k in compiled]
            compiled.clear()
    return records


def _count(instruction, body):
    return sum(instruction in line for line in body)


def describe(kernel):
    multiplying = [body for body in loops(kernel.asm["cubin"]).values() if re.search(r"\bHG?MMA\.", "\n".join(body))]
    products = re.findall(r"\b(wgmma\.mma_async|mma\.sync)", kernel.asm["ptx"])
    return {
        "kernel": kernel.name,
        **resources(kernel.asm["cubin"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": f"{len(products)} {products[0].partition('.')[0]}" if products else "",
        # ptxas waits after every product if it cannot let them overlap, and warns with C7515.
        "serialised": any(_count("HGMMA", body) <= _count("WARPGROUP.DEPBAR", body) > 0 for body in multiplying),
        "async_copies": sum(_count("LDGSTS", body) for body in multiplying),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", type=Path, metavar="FILE", help="write the figures there, as JSON")
    store = parser.parse_args().store
    records = compile_for(80) + compile_for(90)
    for record in records:
        print(*record.values(), sep="\t")
    if store:
        write_json(store, {"triton": triton.__version__, "kernels": records})


if __name__ == "__main__":
    main()
