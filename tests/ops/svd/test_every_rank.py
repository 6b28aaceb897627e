"""Matrices of every rank, with repeated and zero singular values, against float64."""

import itertools

import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from tests.adapt.oracle import covariance
from tests.ops.svd.test_svd import check

SHAPES = [(8, 32), (32, 8), (8, 8), (9, 8), (8, 12)]


def with_spectrum(shape, values):
    u, v = (torch.linalg.qr(torch.randn(side, len(values), dtype=torch.float64)).Q for side in shape)
    return u * values @ v.T


def matrices(shape, seed):
    torch.manual_seed(seed)
    for rank in range(9):
        spectra = torch.rand(8), torch.ones(8), torch.randint(1, 3, (8,)), torch.logspace(0, -9, 8)
        yield from (with_spectrum(shape, values.double() * (torch.arange(8) < rank)) for values in spectra)
    for axis, count, factor in itertools.product((0, 1), (1, 3), (0, 1)):
        matrix = torch.randn(shape, dtype=torch.float64)
        matrix.narrow(axis, 1, count).copy_(factor * matrix.narrow(axis, 0, 1))
        yield matrix


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_batched_svd(device, shape, dtype):
    for seed, rank in itertools.product(range(3), (1, 2, 5, 8)):
        check([matrix.to(device, dtype) for matrix in matrices(shape, seed)], rank)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_decompose(shape):
    """Among equal singular values any vectors are right, so BA is held to what all right choices share."""
    layer, x = nn.Linear(*shape[::-1]), torch.randn(200, shape[1]) * torch.linspace(0.2, 1, shape[1])
    cov = covariance(x, 200)
    cov += 0.01 * cov.diagonal().mean() * torch.eye(shape[1])
    for seed, rank in ((0, 1), (1, 3), (2, 6)):
        for matrix in matrices(shape, seed):
            layer.weight.data = matrix.float()
            weight = layer.weight.detach().double()
            plan = ckpd.decompose(layer, ckpd.calibrate(layer, [x]), rank, None)
            b, a = (factor.double() for factor in plan.factors[""])
            exact = torch.linalg.svdvals(weight @ cov)
            close = {"rtol": 0, "atol": 1e-5 * float(exact[0])}
            torch.testing.assert_close(plan.spectra[""], exact, **close)
            torch.testing.assert_close(torch.linalg.svdvals(b @ a @ cov)[:rank], exact[-rank:], **close)
            torch.testing.assert_close(torch.linalg.svdvals((weight - b @ a) @ cov)[:-rank], exact[:-rank], **close)
            u = nn.functional.normalize(b, dim=0)
            torch.testing.assert_close(u.T @ u, torch.eye(rank).double(), rtol=0, atol=1e-5)
