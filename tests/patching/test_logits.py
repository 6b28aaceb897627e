"""A patched language model's loss never holds all the logits, and they are still there for whoever reads them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpd_fast as ckpd
from ckpd_fast.ops.int8 import cross_entropy
from tests.patching.conftest import error


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 5000).requires_grad_(False)
        self.head.weight.data *= 3

    def forward(self, x, labels=None):
        return self.head(x) if labels is None else F.cross_entropy(self.head(x).view(-1, 5000), labels)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


USES = {
    "shifted": lambda y, t: F.cross_entropy(y[..., :-1, :].contiguous().view(-1, 5000), t[:, 1:].reshape(-1)),
    "summed": lambda y, t: nn.CrossEntropyLoss(reduction="sum")(y.float().flatten(0, 1), t.flatten()),
    "by row": lambda y, t: F.cross_entropy(y.reshape(24, -1), t.flatten(), reduction="none").square().sum(),
    "smoothed": lambda y, t: F.cross_entropy(y.view(-1, 5000), t.flatten(), label_smoothing=0.1),
    "transposed": lambda y, t: F.cross_entropy(y.mT, t),
    "some classes": lambda y, t: y[..., :100].logsumexp(2).sum(),
    "changed in place": lambda y, t: (y[:, 1:].mul_(3), F.cross_entropy(y.view(-1, 5000), t.flatten()))[1],
    "custom function": lambda y, t: F.cross_entropy(Doubled.apply(y).mT, t),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_logits_gives_the_stock_loss_and_gradient(use):
    model, x, labels = Words(), torch.randn(2, 12, 32, requires_grad=True), torch.randint(5000, (2, 12))
    labels[0, 5:] = -100

    def run():
        loss = USES[use](logits := model(x), labels)
        return loss, torch.autograd.grad(loss, x)[0], logits

    exact = run()
    assert "cross-entropy" in ckpd.patch(model, [x]).changed["head"]
    found = run()
    assert found[2]._call.computed == (use not in ("shifted", "summed", "by row"))
    assert error(found[0], exact[0]) < 5e-3 and error(found[1], exact[1]) < 4e-2 and error(found[2], exact[2]) < 2e-2


def test_a_transformers_model_defers_its_logits_only_when_it_is_given_labels(build):
    model, batch = build("llama")
    ckpd.patch(model, [batch["input_ids"]])
    output = model(**batch)
    assert not output.logits._call.computed
    assert type(plain := model(batch["input_ids"], batch["attention_mask"]).logits) is torch.Tensor
    assert (output.logits.detach().numpy() == plain.detach().numpy()).all()


def test_the_gradient_keeps_many_small_probabilities_and_what_all_classes_share():
    weight, x = 0.1 * torch.randn(9000, 48) + 3 * torch.randn(48), torch.randn(40, 48, requires_grad=True)
    bias, labels = torch.zeros(9000).index_fill(0, torch.arange(0, 9000, 1000), 7), torch.randint(9000, (40,))
    exact = F.cross_entropy(F.linear(x, weight, bias), labels, reduction="sum")
    found = cross_entropy(x, weight, bias, labels, None, None).sum()
    assert error(torch.autograd.grad(found, x)[0], torch.autograd.grad(exact, x)[0]) < 0.08


def test_a_label_out_of_range_is_refused():
    model, x = Words(), torch.randn(8, 32, requires_grad=True)
    ckpd.patch(model, [x])
    for label in (5000, -1):
        with pytest.raises(IndexError):
            model(x, torch.full((8,), label))
