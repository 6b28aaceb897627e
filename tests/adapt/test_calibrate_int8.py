import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from tests.adapt.oracle import covariance, distance, inputs_of


def test_a_quantized_model_is_calibrated_as_it_computes():
    model = nn.Sequential(nn.Linear(64, 192), nn.GELU(), nn.Linear(192, 64), nn.Linear(64, 64)).requires_grad_(False)
    x = torch.randn(10, 40, 64)
    exact = ckpd.calibrate(model, [x])
    ckpd.quantize(model, exact)
    rough = ckpd.calibrate(model, [x])
    assert rough.layers == exact.layers
    assert distance(rough.covariance["3"], covariance(inputs_of(model, ["3"], x)["3"], 10)) < 1e-5
    assert 1e-4 < distance(rough.cross["2"], exact.cross["2"]) < 2e-2
    assert ckpd.decompose(model, rough, 8, 2).selected == ckpd.decompose(model, exact, 8, 2).selected


@pytest.mark.parametrize("scaling", ["paper", "max"])
def test_a_wide_layer_sums_many_rows_in_int8_around_their_means(scaling):
    layer, x = nn.Linear(192, 64).requires_grad_(False), 20 + torch.randn(10, 70, 192)
    exact, before = ckpd.calibrate(layer, [x], scaling=scaling), x.clone()
    ckpd.quantize(layer, exact)
    rough = ckpd.calibrate(layer, [x], scaling=scaling)
    assert torch.equal(x, before)
    torch.testing.assert_close(rough.mean_square, exact.mean_square, rtol=1e-5, atol=0)
    # Nearly all of W C is along the mean. The rest is what the smallest components come from.
    rough, exact = (stats.cross[""] - stats.cross[""].mean(1, keepdim=True) for stats in (rough, exact))
    assert distance(rough, exact) < 3e-2
