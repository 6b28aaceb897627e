"""Two real processes. Each case must end on both, with the right result or the same complaint."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ckpd_fast as ckpd
from tests.adapt.oracle import mlp


def cases(rank):
    torch.manual_seed(0)
    model, x = mlp(), torch.randn(20, 12)
    whole = ckpd.calibrate(model, [x])
    for replayed in (model, DistributedDataParallel(model)):
        stats = ckpd.calibrate(replayed, [] if rank else x.split(7), distributed=True)
        torch.testing.assert_close(list(stats.covariance.values()), list(whole.covariance.values()))
        assert stats.images == 20
    with pytest.raises((RuntimeError, TypeError), match="batches: expected tensors"):
        ckpd.calibrate(model, ["cat.png"] if rank else [x], distributed=True)
    with pytest.raises((RuntimeError, ValueError), match="rank: expected"):
        ckpd.decompose(model, whole, 99 if rank else 2, 2, distributed=True)

    plan = ckpd.decompose(model, whole, 2, 2, distributed=True)
    wrapped = DistributedDataParallel(model)
    with pytest.raises(ValueError, match="inject first and wrap afterwards"):
        ckpd.inject(wrapped, plan)
    ckpd.inject(model, plan)
    with pytest.raises(RuntimeError, match="inject first and wrap afterwards"):
        wrapped(x)

    del wrapped
    ckpd.inject(fresh := (torch.manual_seed(0), mlp())[1], plan)
    expected = torch.autograd.grad(fresh(x).square().mean(), ckpd.adapter_parameters(fresh))
    wrapped = DistributedDataParallel(fresh)
    wrapped(x.chunk(2)[rank]).square().mean().backward()
    torch.testing.assert_close([parameter.grad for parameter in ckpd.adapter_parameters(fresh)], list(expected))


def joined(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=120), 2, rank)
    cases(rank)
    dist.destroy_process_group()


def test_no_rank_waits_or_drifts(tmp_path):
    torch.multiprocessing.spawn(joined, (tmp_path / "meeting",), 2)
