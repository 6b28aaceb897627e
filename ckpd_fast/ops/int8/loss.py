"""The cross-entropy of an int8 output layer, which never holds all of its logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.ops.int8.op import int8_linear

# Each piece of the vocabulary rounds its probabilities on a scale of its own, so the unlikely words keep their share.
_CLASSES = 2048


def cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, mean: Tensor | None, std: Tensor | None
) -> Tensor:
    """−log softmax(x Wᵀ + bias)[label] in float32, for x (rows, d) and labels (rows,). Only x gets a gradient.

    The label's own logit and its part of the gradient are exact, and the other classes' are in int8.
    """
    return _CrossEntropy.apply(x.float(), weight, bias, labels, mean, std)


class _CrossEntropy(torch.autograd.Function):
    """The gradient of a row is Σ p_j (W_j − W_label). The forward pass sums it, as flash attention sums values."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        mean: Tensor | None,
        std: Tensor | None,
    ) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            own = F.embedding(labels, weight).float()
            right = (x * own).sum(1, keepdim=True) + (0 if bias is None else bias[labels, None])
            # Of the other classes, relative to exp(peak): the sum of exp(logit), and of exp(logit) W_j.
            peak, mass, pull = right, torch.zeros_like(right), torch.zeros_like(x)
            for first in range(0, len(weight), _CLASSES):
                piece = weight[first : first + _CLASSES]
                logits = int8_linear(
                    x, piece, None if bias is None else bias[first : first + _CLASSES], mean=mean, std=std
                )
                rows = ((labels >= first) & (labels < first + _CLASSES)).nonzero()[:, 0]
                logits[rows, labels[rows] - first] = -torch.inf
                before, peak = peak, peak.maximum(logits.amax(1, keepdim=True))
                # The floor keeps subnormal numbers, which are slow, out of the products.
                odds, decay = logits.sub_(peak).clamp_(min=-60).exp_(), (before - peak).exp()
                mass = odds.sum(1, keepdim=True).addcmul_(mass, decay)
                # With a mean, what all classes' weights share is applied exactly, also to odds that round to zero.
                pull = int8_linear(odds, piece.T, mean=odds.new_zeros(len(piece))).addcmul_(pull, decay)
            total = mass + (right - peak).exp()
            ctx.save_for_backward((pull - mass * own) / total, x, weight, bias, labels)
            return (total.log() + (peak - right))[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slope, x, weight, bias, labels = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            weight = weight.float()
            slope = F.linear(x, weight, None if bias is None else bias.float()).softmax(1) @ weight - weight[labels]
        return slope * grad[:, None], *[None] * 5
