"""cov += xᵀx on the rows of a calibration, against `addmm` and the `syrk` of cuBLAS or NumPy."""

import pytest
import torch

from bench.harness import Peer
from ckpd_fast import ops
from ckpd_fast.measure.op_workloads import WORKLOADS
from ckpd_fast.ops.probe import relative_error
from ckpd_fast.runtime import has_fast_bf16

TOKENS = 197
addmm, syrk = WORKLOADS.find("op", "accumulate_covariance").peers.values()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("width", [768, 3072])
def test_covariance(compare, device, quick, width, dtype):
    if dtype == torch.bfloat16 and not has_fast_bf16(device):
        pytest.skip("no bf16 in this device's hardware")
    images = 60 if device.type == "cuda" or (width == 768 and not quick) else 10
    x = torch.randn(images * TOKENS, width, device=device).to(dtype)
    cov, peer_cov = torch.zeros(2, width, width, device=device)
    compiled = torch.compile(addmm)
    # Every eighth row is enough to meet each tile, and costs an eighth in float64.
    exact = x[:, ::8].double().T @ x.double()
    compare(
        f"{images} × {TOKENS} rows, width {width}, {str(dtype).removeprefix('torch.')}",
        ours=lambda: ops.accumulate_covariance(cov, x),
        error=lambda _: relative_error(cov[::8], exact),
        tolerance=1e-5 if dtype == torch.float32 else 1e-4,
        peers={
            "addmm": Peer(lambda: addmm(peer_cov, x), "covariance"),
            "addmm, compiled": Peer(lambda: compiled(peer_cov, x), "covariance")
            if x.is_cuda
            else "the same call on a CPU",
            "syrk": Peer(lambda: syrk(peer_cov, x), "covariance"),
        },
        # On a GPU, an fp32 product is six in bf16.
        flops=len(x) * width * (width + 1) * (6 if x.is_cuda and dtype == torch.float32 else 1),
        dtype=torch.bfloat16 if x.is_cuda else dtype,
    )
