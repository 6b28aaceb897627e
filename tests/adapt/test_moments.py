from pathlib import Path

import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from tests.adapt.oracle import inputs_of, mlp


def assert_moments(stats, name, rows, rtol=1e-5):
    rows = rows.double().reshape(-1, rows.shape[-1]).cpu()
    variance, mean = torch.var_mean(rows, dim=0, correction=0)
    assert stats.mean[name].dtype == stats.variance[name].dtype == torch.float32
    assert stats.rows[name] == len(rows)
    torch.testing.assert_close(stats.mean[name].cpu().double(), mean, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(stats.variance[name].cpu().double(), variance, rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("scaling", ["paper", "max"])
def test_every_layer_has_the_moments_of_its_rows_whole_added_or_loaded(device, scaling, tmp_path):
    model, x = mlp().to(device), torch.randn(10, 7, 12, device=device)
    whole = ckpd.calibrate(model, x.split(4), scaling=scaling)
    whole.save(tmp_path / "stats.safetensors")
    added = sum(ckpd.calibrate(model, [part], scaling=scaling) for part in x.split(3))
    assert whole.cross
    for stats in (whole, added, ckpd.Statistics.load(tmp_path / "stats.safetensors")):
        for name, rows in inputs_of(model, stats.layers, x).items():
            assert_moments(stats, name, rows)


def test_a_large_mean_does_not_drown_the_variance(device):
    x = 1e4 + torch.randn(40, 300, 16, device=device)
    assert_moments(ckpd.calibrate(nn.Linear(16, 16).to(device), x.split(16)), "", x, rtol=1e-3)


@pytest.mark.parametrize("d_out", [1, 4])
def test_padding_is_left_out_even_where_it_is_a_whole_batch(device, d_out):
    x, mask = 3 + torch.randn(3, 5, 4, device=device), torch.arange(5) < torch.tensor([[0], [3], [5]])
    batches = [(x[:1], mask[:1]), (x[1:], mask[1:])]
    model = nn.Linear(4, d_out).to(device)
    stats = ckpd.calibrate(model, batches, forward=lambda m, b: m(b[0]), mask=lambda b: b[1])
    assert_moments(stats, "", x[mask])


def test_a_layer_that_runs_twice_counts_both_inputs(device):
    layer, x = nn.Linear(4, 4).to(device), torch.randn(9, 4, device=device)
    stats = ckpd.calibrate(layer, x.split(3), forward=lambda model, batch: model(model(batch)))
    assert_moments(stats, "", torch.cat([x, layer(x).detach()]))


def test_a_released_file_has_none_and_neither_has_a_sum_with_it():
    released = ckpd.Statistics.load(Path(__file__).parents[1] / "stored/v1/statistics.safetensors")
    assert released.mean == released.variance == (released + released).mean == {}
