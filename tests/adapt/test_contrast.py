"""Every route of the contrast method against its equation in float64."""

import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from ckpd_fast.adapt.calibration import few_rows
from ckpd_fast.adapt.decomposition import contrast
from tests.adapt.oracle import covariance, distance

WIDTH = 256


@pytest.fixture(autouse=True)
def narrow_layers_hold_rows(monkeypatch):
    monkeypatch.setattr(few_rows, "_LEAST_WIDTH", WIDTH)


def rows(count, device="cpu"):
    """With a spectrum that decays, in a basis of its own."""
    basis = torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    return (torch.randn(count, WIDTH) / torch.arange(1, WIDTH + 1) @ basis).to(device)


def calibrated(layer, x, **options):
    return ckpd.calibrate(layer, x.split(25), method="contrast", **options)


def equation(layer, old, new, rank):
    """A, the ratios of its rows, and Ĉ."""
    known, wanted = (covariance(x.cpu(), len(x)) for x in (old, new))
    known += 0.01 * known.diagonal().mean() * torch.eye(WIDTH)
    values, vectors = torch.linalg.eigh(known)
    whiten, weight = vectors * values.rsqrt(), layer.weight.detach().cpu().double()
    ratios, vectors = (part[..., -rank:] for part in torch.linalg.eigh(whiten.T @ wanted @ whiten))
    usual = (weight @ wanted @ weight.T).diagonal().mean()
    return (whiten @ vectors * contrast.GAIN * (usual / ratios.clamp(min=1)).sqrt()).T, ratios, known


@pytest.mark.parametrize("rank", [6, 20])
@pytest.mark.parametrize(("old", "new"), [(60, 40), (60, 300), (300, 40), (300, 300)])
def test_few_rows_or_many_and_few_vectors_or_all(device, monkeypatch, old, new, rank):
    if rank == 6:
        monkeypatch.delattr(contrast, "_dense_eigenpairs")
    layer, old, new = nn.Linear(WIDTH, 24).to(device), rows(old, device), rows(new, device)
    stats, fresh = calibrated(layer, old), calibrated(layer, new)
    with torch.autocast(device.type, torch.bfloat16):
        plan = ckpd.decompose(layer, stats, rank, None, method="contrast", new=fresh)
    exact, _, known = equation(layer, old, new, rank)
    b, a = (factor.cpu() for factor in plan.factors[""])
    assert not b.any() and distance(a.T @ a, exact.T @ exact) < 1e-3
    assert distance(plan.spectra[""], torch.linalg.svdvals(layer.weight.detach().cpu().double() @ known)) < 1e-5


@pytest.mark.parametrize("count", [0, 3])
def test_fewer_new_rows_than_the_rank(count):
    layer, old, new = nn.Linear(WIDTH, 24), rows(60), torch.cat([rows(count), torch.zeros(2, WIDTH)])
    plan = ckpd.decompose(layer, calibrated(layer, old), 6, None, method="contrast", new=calibrated(layer, new))
    a, (exact, _, known) = plan.factors[""][1].double(), equation(layer, old, new, 6)
    torch.testing.assert_close(a @ known @ a.T, exact @ known @ exact.T, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close((new.double() @ a.T).abs(), (new.double() @ exact.T).abs(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("count", [60, 100])
def test_no_damping_is_refused_where_the_covariance_is_singular(count):
    stats = calibrated(layer := nn.Linear(WIDTH, 24), rows(count))
    with pytest.raises(ValueError, match="singular; use a damping above 0"):
        ckpd.decompose(layer, stats, 6, None, method="contrast", new=stats, damping=0)


@pytest.mark.parametrize("scaling", ["paper", "max"])
def test_held_rows_read_add_and_save_as_the_covariance(scaling, tmp_path):
    layer, x = nn.Linear(WIDTH, WIDTH), rows(60).view(30, 2, WIDTH)
    stats, dense = calibrated(layer, x, scaling=scaling), ckpd.calibrate(layer, [x], scaling=scaling)
    assert stats.nbytes < dense.nbytes / 3
    stats.save(tmp_path / "stats")
    for found in (stats, ckpd.Statistics.load(tmp_path / "stats"), stats + dense, stats + stats):
        assert distance(found.covariance[""], dense.covariance[""]) < 1e-5
    assert distance(*(torch.mm(*ckpd.decompose(layer, s, 240, 1).factors[""]) for s in (stats, dense))) < 1e-3


def test_a_nan_among_held_rows_is_named():
    x = rows(10)
    x[7, 2] = torch.nan
    with pytest.raises(ValueError, match="first reach layer"):
        calibrated(nn.Linear(WIDTH, 4), x)
