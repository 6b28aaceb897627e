"""A linear layer with the child that `quantize` gives it computes through that child, with or without an adapter."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import ckpd_fast as ckpd
from ckpd_fast.adapt.layers.subclass import INT8, has_plain_forward, reclass


class PlusOne(nn.Module):
    def forward(self, x, weight, bias, b=None, a=None, start=None):
        return F.linear(x, weight if b is None else weight + b @ a - torch.mm(*start), bias) + 1


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
@pytest.mark.parametrize("make", [lambda: nn.Linear(6, 8), lambda: Conv1D(8, 6)], ids=["Linear", "Conv1D"])
@torch.no_grad()
def test_the_child_is_used_before_with_and_after_an_adapter(make, dropout):
    model, x = nn.Sequential(make()), torch.randn(20, 6)
    kind, expected = type(model[0]), model(x) + 1
    plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, top_k=None)

    def check():
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(each(x), expected)

    model[0].add_module(INT8, PlusOne())
    reclass(model[0])
    assert has_plain_forward(model[0])
    check()
    ckpd.inject(model, plan, dropout=dropout)
    check()
    with ckpd.disabled(model):
        check()
    ckpd.merge(model)
    check()
    delattr(model[0], INT8)
    reclass(model[0])
    assert type(model[0]) is kind
