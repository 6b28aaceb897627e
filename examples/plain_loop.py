"""The four calls around a plain PyTorch loop: a small network learns the digits 8 and 9 from five images each."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import ckpd_fast as ckpd

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
(x, test_x), (y, test_y) = x.split(1200), y.split(1200)
model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10))


def fit(parameters: Iterable[nn.Parameter], rows: torch.Tensor, lr: float) -> None:
    optimizer = torch.optim.Adam(parameters, lr)
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def accuracy(rows: torch.Tensor) -> float:
    return 100 * (model(test_x[rows]).argmax(1) == test_y[rows]).float().mean().item()


fit(model.parameters(), y < 8, lr=3e-3)
before = accuracy(test_y < 10)

memory = torch.cat([(y == digit).nonzero()[:5, 0] for digit in range(8)])
shots = torch.cat([(y == digit).nonzero()[:5, 0] for digit in (8, 9)])
model.requires_grad_(False)
stats = ckpd.calibrate(model, [x[memory]])
plan = ckpd.decompose(model, stats, rank=16, top_k=2)
ckpd.inject(model, plan)
fit(ckpd.adapter_parameters(model), torch.cat([memory, shots]), lr=1e-3)
ckpd.merge(model)

after, old, new = accuracy(test_y < 10), accuracy(test_y < 8), accuracy(test_y >= 8)
print(plan)
print(f"all ten digits: {before:.1f}% before, {after:.1f}% after ({old:.1f}% on 0 to 7, {new:.1f}% on 8 and 9)")
