"""On the real weights of ViT-B/16. bench/test_decomposition.py checks all 48 layers on 60 images."""

import pytest
import torch

import ckpd_fast as ckpd
from bench.peers import Corda
from bench.workloads import photographs, vit_b
from tests.adapt.oracle import covariance, distance, inputs_of, paper

pytestmark = pytest.mark.weights


@pytest.fixture(scope="module")
def model():
    return vit_b(pretrained=True, blocks=2)


@pytest.fixture(scope="module")
def images():
    return photographs(12)


def test_agrees_with_the_equations_in_float64_and_keeps_its_outputs(model, images):
    stats = ckpd.calibrate(model, images.split(5), ["blocks.1.*"])
    plan = ckpd.decompose(model, stats, 128, None)
    assert len(plan.selected) == 4
    for name, rows in inputs_of(model, plan.selected, images).items():
        b, a, asr = paper(model.get_submodule(name).weight, covariance(rows, len(images)), 128)
        assert distance(torch.mm(*plan.factors[name]), b @ a) < 5e-3
        assert plan.scores[name] == pytest.approx(asr, rel=0.01)
    before = model(images[:2])
    ckpd.inject(model, plan)
    torch.testing.assert_close(model(images[:2]), before, rtol=0, atol=1e-4)
    ckpd.merge(model)
    torch.testing.assert_close(model(images[:2]), before, rtol=0, atol=1e-4)


def test_agrees_with_peft_as_far_as_its_float32_reaches(model, images):
    """Neighbouring singular values differ by 0.4% at the cut, so PEFT's rounding moves its BA, by thread count too."""
    name = "blocks.1.mlp.fc2"
    rows = inputs_of(model, [name], images)[name].double()
    b, a, _ = paper(model.get_submodule(name).weight, covariance(rows / rows.amax((1, 2), keepdim=True), 12), 128)
    plan = ckpd.decompose(model, ckpd.calibrate(model, [images], [name], scaling="max"), 128, None)
    assert distance(torch.mm(*plan.factors[name]), b @ a) < 5e-4
    corda, spectrum = Corda(model, [name], 128), plan.spectra[name]
    corda.preprocess(images)
    # An error of ε σ_max in the matrix turns the subspace by at most that over the gap.
    bound = torch.finfo(torch.float32).eps * spectrum[0] / (spectrum[-129] - spectrum[-128])
    assert distance(corda.product(name), b @ a) < bound < 0.5
