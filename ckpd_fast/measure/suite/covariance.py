"""cov += xᵀx on the rows of a calibration, against `addmm` and the `syrk` of cuBLAS or NumPy."""

from collections.abc import Iterator
from functools import partial

import torch

from ckpd_fast import ops
from ckpd_fast.measure.op_workloads import WORKLOADS
from ckpd_fast.measure.suite.race import Bench, Case, Peer, named
from ckpd_fast.ops.probe import relative_error

_TOKENS = 197


def cases(bench: Bench) -> Iterator[Case]:
    for dtype in bench.dtypes:
        for width in (768,) if bench.quick and not bench.on_gpu else (768, 1536, 3072):
            yield partial(_race, bench, width, dtype)


def _race(bench: Bench, width: int, dtype: torch.dtype) -> None:
    addmm, syrk = WORKLOADS.find("op", "accumulate_covariance").peers.values()
    images = 60 if bench.on_gpu else 1 if bench.quick else 60 if width == 768 else 10
    x = torch.randn(images * _TOKENS, width, device=bench.device).to(dtype)
    cov, peer_cov = torch.zeros(2, width, width, device=bench.device)
    # Every eighth row is enough to meet each tile, and costs an eighth in float64.
    exact = x[:, ::8].double().T @ x.double()
    peers: dict[str, Peer | str] = {
        "addmm": Peer(lambda: addmm(peer_cov, x), "covariance"),
        "syrk": Peer(lambda: syrk(peer_cov, x), "covariance"),
    }
    if bench.on_gpu:  # On a CPU it compiles to the same call.
        peers["addmm, compiled"] = bench.compiled(
            lambda: Peer(partial(torch.compile(addmm), peer_cov, x), "covariance")
        )
    bench.compare(
        f"{images} × {_TOKENS} rows, width {width}, {named(dtype)}",
        ours=lambda: ops.accumulate_covariance(cov, x),
        error=lambda _: relative_error(cov[::8], exact),
        tolerance=1e-5 if dtype == torch.float32 else 1e-4,
        peers=peers,
        # On a GPU, an fp32 product is six in bf16.
        flops=len(x) * width * (width + 1) * (6 if bench.on_gpu and dtype == torch.float32 else 1),
        dtype=torch.bfloat16 if bench.on_gpu else dtype,
    )
