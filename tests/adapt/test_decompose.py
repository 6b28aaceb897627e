import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from ckpd_fast.adapt import Site
from ckpd_fast.adapt.decomposition.condensed import condensed
from ckpd_fast.ops.svd import gram, grouping
from tests.adapt.oracle import covariance, distance, inputs_of, mlp, paper


def products(plan):
    return {name: b @ a for name, (b, a) in plan.factors.items()}


@pytest.fixture
def calibrated():
    model, x = mlp(), torch.randn(10, 7, 12)
    return model, ckpd.calibrate(model, [x], method="asvd"), x


def test_factors_and_scores_are_the_papers(device):
    model, x = mlp().to(device), torch.randn(10, 7, 12, device=device)
    plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=4, top_k=None)
    for name, rows in inputs_of(model, plan.scores, x).items():
        b, a, asr = paper(model.get_submodule(name).weight, covariance(rows, 10), 4)
        signs = (b * plan.factors[name][0]).sum(0).sign()
        assert distance(plan.factors[name][0], b * signs) < 1e-3
        assert distance(plan.factors[name][1], a * signs[:, None]) < 1e-3
        assert plan.scores[name] == pytest.approx(asr, rel=1e-3)
    assert plan.selected == sorted(plan.scores, key=plan.scores.get)


def test_a_dominant_input_direction_leaves_the_factors_exact():
    model = nn.Sequential(nn.Linear(256, 512))
    stats = ckpd.calibrate(model, [torch.randn(600, 256) + 300 * torch.randn(256)])
    b, a, _ = paper(model[0].weight, stats.covariance["0"].double(), 32, damping=1e-3)
    assert distance(products(ckpd.decompose(model, stats, 32, 1, damping=1e-3))["0"], b @ a) < 2e-4


@pytest.mark.parametrize("shape", [(20, 12), (8, 24)])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_few_rows_a_dead_channel_and_any_scale(shape, scale):
    model, x = nn.Sequential(nn.Linear(*shape[::-1])), torch.randn(3, shape[1])
    x[:, 1] = 0
    usual, scaled = (ckpd.decompose(model, ckpd.calibrate(model, [rows]), 4, 1) for rows in (x, scale * x))
    torch.testing.assert_close(products(scaled), products(usual), rtol=0, atol=1e-4)


@pytest.mark.parametrize("zeroed", ["input", "weight"])
def test_zeros_give_finite_factors(zeroed):
    model, x = mlp(), torch.randn(20, 12)
    (x if zeroed == "input" else model[0].weight.data).zero_()
    plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), 4, None)
    assert len(plan.selected) == 3 and all(product.isfinite().all() for product in products(plan).values())


def test_the_other_methods(calibrated):
    model, stats, x = calibrated
    weight = model[0].weight.detach().double()
    for method, scale in {"svd": torch.ones(12), "asvd": x.abs().mean((0, 1)).sqrt()}.items():
        u, s, vh = torch.linalg.svd(weight * scale, full_matrices=False)
        plan = ckpd.decompose(model, stats, 3, None, method=method, damping=0)
        assert distance(products(plan)["0"], u[:, -3:] * s[-3:] @ vh[-3:] / scale) < 1e-4
    b, a = ckpd.decompose(model, stats, 3, None, method="lora").factors["0"]
    assert not b.any() and a.all()


def test_layer_choice(calibrated):
    model, stats, _ = calibrated
    plan = ckpd.decompose(model, stats, 3, 1, select="energy")
    assert plan.scores == pytest.approx({name: float(s[-3:].sum() / s.sum()) for name, s in plan.spectra.items()})
    assert plan.selected == [min(plan.scores, key=plan.scores.get)]
    assert sorted(ckpd.decompose(model, stats, 3, 2, select="uniform").selected) == ["0", "2"]
    assert ckpd.decompose(model, stats, 3, select=["4"]).selected == ["4"]


def test_adaptive_rank_favours_flat_spectra_within_the_budget():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    nn.init.orthogonal_(model[0].weight)
    plan = ckpd.decompose(model, ckpd.calibrate(model, [torch.randn(4000, 16)]), 4, 2, adaptive_rank=True)
    assert {name: len(a) for name, (_, a) in plan.factors.items()} == {"0": 7, "1": 1}


def test_a_small_layer_is_skipped_unless_it_was_named(calibrated):
    model, stats, x = calibrated
    assert set(ckpd.decompose(model, stats, 11, None).skipped) == {"2", "4"}
    with pytest.raises(ValueError, match="layer '2' cannot be adapted: rank 11"):
        ckpd.decompose(model, ckpd.calibrate(model, [x], ["0", "2"]), 11, None)


@pytest.mark.parametrize(
    ("rank", "top_k", "message"),
    [
        (0, 1, "rank: expected 1 to 12"),
        (-1, 1, "rank"),
        (13, 1, "rank"),
        (2, 4, "top_k: expected 1 to 3 .*'0', '2', '4'"),
    ],
)
def test_ranges_are_stated(calibrated, rank, top_k, message):
    with pytest.raises(ValueError, match=message):
        ckpd.decompose(*calibrated[:2], rank, top_k)


def test_statistics_of_other_weights_are_refused(calibrated):
    with pytest.raises(ValueError, match="another weight in layer '2'"):
        ckpd.decompose(mlp(), calibrated[1], 2, 1)


def test_a_memory_budget_splits_the_batch_and_changes_nothing(device, monkeypatch):
    monkeypatch.setattr(grouping, "_UNBATCHED", ())
    sizes, lower_grams = [], gram.lower_grams
    monkeypatch.setattr(gram, "lower_grams", lambda batch: sizes.append(len(batch)) or lower_grams(batch))
    model = mlp().to(device)
    stats = ckpd.calibrate(model, [torch.randn(50, 12)])
    whole, chunked = (ckpd.decompose(model, stats, 3, None, memory_budget=budget) for budget in (1 << 30, 1))
    # With every layer chosen, each has one eigenproblem.
    assert sorted(sizes[:2]) == [1, 2] and sizes[2:] == [1] * 3
    torch.testing.assert_close(products(whole), products(chunked))


def test_statistics_and_plans_survive_a_file(calibrated, tmp_path):
    model, stats, _ = calibrated
    stats.save(tmp_path / "stats")
    ckpd.decompose(model, ckpd.Statistics.load(tmp_path / "stats"), 3, 2).save(tmp_path / "plan")
    loaded, plan = ckpd.Plan.load(tmp_path / "plan"), ckpd.decompose(model, stats, 3, 2)
    assert (loaded.scores, loaded.selected) == (plan.scores, plan.selected)
    torch.testing.assert_close(loaded.factors, plan.factors, rtol=0, atol=0)
    with pytest.raises(ValueError, match="is not a plan file"):
        ckpd.Plan.load(tmp_path / "stats")
    (tmp_path / "plan").write_bytes((tmp_path / "plan").read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged or truncated"):
        ckpd.Plan.load(tmp_path / "plan")


@pytest.mark.parametrize(("least", "rows"), [(1e-1, 16), (1e-4, 48)])
def test_a_tall_weight_is_condensed_only_while_that_keeps_its_spectrum(least, rows):
    layer = nn.Linear(16, 48)
    u, v = (torch.linalg.qr(torch.randn(side, 16)).Q for side in (48, 16))
    layer.weight.data = u * least ** torch.linspace(0, 1, 16) @ v.T
    stats = ckpd.calibrate(layer, [torch.randn(100, 16) * torch.logspace(0, -1, 16)])
    site = Site("", layer.weight.detach(), stats, 0.01, torch.Generator())
    found, exact = (torch.linalg.svdvals(matrix.double()) for matrix in (condensed(site, True)[0], site.weighted()))
    assert len(condensed(site, True)[0]) == rows
    torch.testing.assert_close(found, exact, rtol=1e-3, atol=0)
