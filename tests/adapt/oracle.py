"""The paper's equations as written, in float64, and small models to try them on."""

import copy

import torch
from torch import nn


def inputs_of(model, names, batch):
    """Each named `nn.Linear`'s input."""
    seen = {}
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0]}))
        for name in names
    ]
    with torch.no_grad():
        model(batch)
    for hook in hooks:
        hook.remove()
    return seen


def covariance(x, images):
    rows = x.detach().double().flatten(0, -2)
    return rows.T @ rows / images


def paper(weight, cov, rank, damping=0.01):
    """B, A and ASR, through the inverse."""
    damped = cov + damping * cov.diagonal().mean() * torch.eye(len(cov)).to(cov)
    u, s, vh = torch.linalg.svd(weight.detach().double() @ damped, full_matrices=False)
    root = s[-rank:].sqrt()
    return u[:, -rank:] * root, root[:, None] * torch.linalg.solve(damped, vh[-rank:].T).T, float(s[-rank] / s[-1])


def distance(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def mlp():
    """A tall, a wide and a square layer."""
    return nn.Sequential(nn.Linear(12, 40), nn.GELU(), nn.Linear(40, 10), nn.GELU(), nn.Linear(10, 10, bias=False))


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
