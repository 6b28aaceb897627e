"""A guarded adapter's A, and every step of it, stays out of the input directions that old data uses most."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from tests.adapt.oracle import covariance, distance, mlp, outputs


def uneven(rows, width, strong):
    """Rows whose variance lies mostly in `strong` directions."""
    scales = torch.where(torch.arange(width) < strong, torch.linspace(30, 20, width), 1.0)
    return torch.randn(rows, width) * scales @ torch.linalg.qr(torch.randn(width, width)).Q


def plan_for(model, x, rank=4):
    return ckpd.decompose(model, ckpd.calibrate(model, [x]), rank, None, method="guarded")


@pytest.mark.parametrize(("d_in", "d_out", "bound"), [(96, 128, 0.01), (256, 64, 0.15)], ids=["from C", "from W C"])
def test_the_guard_is_the_damped_inverse_on_the_leading_eigenvectors(device, d_in, d_out, bound):
    model, x = nn.Sequential(nn.Linear(d_in, d_out)).to(device), uneven(4000, d_in, 16).to(device)
    guard, cov = plan_for(model, x).guards["0"].double(), covariance(x, 1)
    values, vectors = (part[..., -16:] for part in torch.linalg.eigh(cov / cov.diagonal().mean()))
    assert distance(guard @ guard.T, vectors * (1 - 0.1 / (values + 0.1)) @ vectors.T) < bound


@pytest.mark.parametrize("x", [torch.zeros(5, 12), torch.ones(1, 12)], ids=["zeros", "one row"])
def test_inputs_that_span_few_directions(x):
    model = mlp()
    guard = plan_for(model, x).guards["0"].double()
    assert torch.linalg.matrix_rank(guard, atol=0.01) == x.any()


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_old_outputs_move_far_less_than_under_lora_and_alike_in_peft(optimizer):
    original, old = nn.Sequential(nn.Linear(64, 64)), uneven(500, 64, 8) / 10
    new, target = old[:40] + torch.randn(40, 64), torch.randn(40, 64)
    stats, found = ckpd.calibrate(original, [old]), {}
    for name in ("lora", "guarded", "PEFT"):
        model = copy.deepcopy(original)
        plan = ckpd.decompose(model, stats, 8, None, method="lora" if name == "lora" else "guarded")
        model = ckpd.to_peft(model, plan) if name == "PEFT" else (ckpd.inject(model, plan, freeze=True), model)[1]
        rate = 1e-2 if optimizer is torch.optim.AdamW else 1.0
        steps = optimizer([p for p in model.parameters() if p.requires_grad], rate, weight_decay=0)
        for _ in range(60):
            (model(new) - target).square().mean().backward()
            steps.step()
            steps.zero_grad()
        found[name] = [outputs(model, x) - outputs(original, x) for x in (old, new)]
    forgotten = {name: on_old.norm() / on_new.norm() for name, (on_old, on_new) in found.items()}
    assert forgotten["guarded"] < forgotten["lora"] / 3 and found["guarded"][1].norm() > found["lora"][1].norm() / 2
    torch.testing.assert_close(found["PEFT"], found["guarded"], rtol=0, atol=1e-3)


def test_a_stored_plan_keeps_its_guards_and_they_take_little_memory(tmp_path):
    model = nn.Sequential(nn.Linear(768, 3072), nn.Linear(3072, 768)).bfloat16()
    plain = len(pickle.dumps(model))
    stats = ckpd.calibrate(model, [torch.randn(64, 768).bfloat16()])
    (plan := ckpd.decompose(model, stats, 16, None, method="guarded")).save(tmp_path / "plan")
    torch.testing.assert_close((loaded := ckpd.Plan.load(tmp_path / "plan")).guards, plan.guards, rtol=0, atol=0)
    ckpd.inject(model, loaded)
    assert model[1].weight_adapter.guard.shape == (3072, 16) and len(pickle.dumps(model)) < 1.07 * plain
