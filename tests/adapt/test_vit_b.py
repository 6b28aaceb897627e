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
    model = vit_b(pretrained=True)
    model.blocks = model.blocks[:2]
    return model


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


def test_agrees_with_peft_on_a_well_conditioned_layer(model, images):
    name = "blocks.1.mlp.fc2"
    plan = ckpd.decompose(model, ckpd.calibrate(model, [images], [name], scaling="max"), 128, None)
    assert plan.spectra[name][0] < 2e4 * plan.spectra[name][-1]  # PEFT's fp32 is a sound oracle only up to here
    corda = Corda(model, [name], 128)
    corda.preprocess(images)
    assert distance(corda.product(name), torch.mm(*plan.factors[name]).double()) < 5e-3
