"""One optimiser step on a global batch, divided among processes and accumulation steps.

It never waits for a GPU.
"""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckpd_fast import runtime
from ckpd_fast.config.schema import RuntimeSettings, Schedule
from ckpd_fast.inference.scoring import inference
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.models.heads import Targets
from ckpd_fast.runtime import upload
from ckpd_fast.training.anchors import Anchors, drift
from ckpd_fast.training.batches import Batch
from ckpd_fast.training.feed import Feed
from ckpd_fast.training.focus import Focus, sample_rows
from ckpd_fast.training.graphs import Graphed
from ckpd_fast.training.loss_terms import LOSS_TERMS, Rows


class _Piece(NamedTuple):
    """The arguments of `_Objective`, on the device."""

    x: Tensor
    means: Tensor
    targets: Targets
    weights: Tensor | None
    held: tuple[Tensor, Tensor] | None


class _Objective(nn.Module):
    def __init__(self, classifier: Classifier, start: int, weights: Mapping[str, float]) -> None:
        super().__init__()
        self.classifier, self.start = classifier, start
        self.terms = [(LOSS_TERMS.find("losses", name), weight) for name, weight in weights.items() if weight]

    def forward(
        self, x: Tensor, means: Tensor, targets: Targets, weights: Tensor | None, held: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor | None]:
        seen = self.classifier.summarise(x, self.start)
        summaries = torch.cat([seen, self.classifier.memory.means[means]])
        losses, moments = self.classifier.head.row_losses(summaries, targets)
        if held:
            losses = losses + F.pad(drift(seen, *held), (0, len(means)))
        for term, weight in self.terms:
            losses = losses + weight * term(Rows(summaries, targets, self.classifier)).expand_as(losses)
        return (losses if weights is None else losses * weights).sum(), moments


def parameter_groups(classifier: Classifier, schedule: Schedule) -> list[dict[str, Any]]:
    """What the session trains. Parameters of the head that it leaves out are frozen."""
    groups = [(parameters, share * schedule.lr) for parameters, share in classifier.head.trainable()]
    groups.append(([p for p in classifier.backbone.parameters() if p.requires_grad], schedule.backbone_lr))
    classifier.requires_grad_(False)
    return [
        {"params": [parameter.requires_grad_(True) for parameter in parameters], "lr": lr, "peak_lr": lr}
        for parameters, lr in groups
        if parameters and lr
    ]


class Stepper:
    def __init__(
        self,
        classifier: Classifier,
        groups: list[dict[str, Any]],
        feed: Feed,
        schedule: Schedule,
        limits: RuntimeSettings,
        anchors: Anchors | None = None,
        focus: Focus | None = None,
    ) -> None:
        self._head, self._feed, self._schedule, self._limits = classifier.head, feed, schedule, limits
        self._classifier, self._device, self._anchors, self._focus = (
            classifier,
            classifier.backbone.device,
            anchors,
            focus,
        )
        self.parameters: list[nn.Parameter] = [parameter for group in groups for parameter in group["params"]]
        s = schedule
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(groups, momentum=s.momentum, weight_decay=s.weight_decay, fused=True)
            if s.optimizer == "sgd"
            else torch.optim.AdamW(groups, betas=(s.momentum, 0.999), weight_decay=s.weight_decay, fused=True)
        )
        self._objective: Any = _Objective(classifier, feed.start, schedule.losses)
        self._no_sync: Any = nullcontext
        if runtime.world_size() > 1:
            self._objective = DistributedDataParallel(self._objective, broadcast_buffers=False)
            self._no_sync = self._objective.no_sync
        if limits.compile:
            self._objective = torch.compile(self._objective)
        # Loss terms are users' code, whose Python a graph would run only once.
        recordable = self._head.recordable and not any(schedule.losses.values()) and runtime.world_size() == 1
        graphs = limits.cuda_graph and not limits.compile and recordable and self._device.type == "cuda"
        self._graphed = Graphed(self._gradients, self._device) if graphs else None
        # Losses that compare rows are cut only as far as the settings ask.
        self._most_images = limits.micro_batch
        if not (self._head.couples_rows or any(schedule.losses.values())):
            self._most_images = classifier.backbone.chunk_size(limits.micro_batch, gradients=True)

    def __call__(self, batch: Batch, lr_scale: float) -> Tensor:
        """Take the step. Returns this rank's part of the batch's loss."""
        if self._focus and batch.step >= self._focus.first_step:
            batch = self._focused(batch, self._focus)
        ranks = runtime.world_size()
        turns = math.ceil(batch.images / (ranks * (self._most_images // 2 * 2)))
        pieces = [batch.piece(runtime.rank() * turns + turn, ranks * turns) for turn in range(turns)]
        # With more ranks than pairs of rows, an idle rank still has to join the backward pass: it runs with weight 0.
        weighted = [(piece, 1.0) if len(piece) else (batch.part(slice(0, 1), slice(0, 0)), 0.0) for piece in pieces]
        if self._graphed:
            total, gradients = self._graphed([(self._loaded(piece), weight) for piece, weight in weighted], len(batch))
        else:
            total, gradients = self._gradients(weighted, len(batch))

        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_scale
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.clone()

    def _gradients(self, weighted: list[tuple[Any, float]], size: int) -> tuple[Tensor, list[Tensor | None]]:
        """The loss and the clipped gradients. Pieces that are still on the host are loaded one at a time."""
        self.optimizer.zero_grad()
        ranks, turns = runtime.world_size(), len(weighted)
        whole = self._whole_moments(weighted) if self._head.couples_rows and ranks * turns > 1 else None
        total = torch.zeros((), device=self._device)
        for turn, (piece, weight) in enumerate(weighted):
            with self._no_sync() if turn < turns - 1 else nullcontext():
                rows, moments = self._forward(piece, weight)
                loss = rows / size
                total += loss.detach()
                if moments is not None:
                    coupled = self._head.batch_loss(moments if whole is None else whole + (moments - moments.detach()))
                    total += coupled.detach() / (ranks * turns)
                    loss = loss + coupled
                # DDP averages over ranks, and each loss is already a share of the whole.
                (loss * ranks).backward()
        if self._schedule.clip:
            nn.utils.clip_grad_norm_(self.parameters, self._schedule.clip)
        return total, [parameter.grad for parameter in self.parameters]

    def _focused(self, batch: Batch, focus: Focus) -> Batch:
        """The rows are drawn from the whole batch, so that they are the same on any number of devices."""
        summaries = torch.zeros(len(batch), *self._head.summary_shape, device=self._device)
        for chunk in runtime.my_chunks(len(batch), self._feed.chunk_size):
            x = self._feed.rows(batch.part(chunk, slice(0)))
            with inference(self._limits.precision, self._device):
                summaries[chunk] = self._classifier.summarise(x, self._feed.start)
        with inference(self._limits.precision, self._device):
            targets = Targets(*(upload(field, self._device) for field in batch.targets))
            losses = self._head.row_losses(runtime.add_up(summaries), targets)[0]
        focus.see(batch.items, summaries)
        rows, weights = sample_rows(losses, math.ceil(focus.share * len(batch)), float(batch.draws[0, -1] * 4096 % 1))
        return replace(batch, picks=rows, weights=weights)

    def _loaded(self, piece: Batch) -> _Piece:
        picks = slice(None) if piece.picks is None else piece.picks
        targets = Targets(*(upload(field, self._device)[picks] for field in piece.targets))
        held = self._anchors.of(piece.items) if self._anchors else None
        return _Piece(self._feed.rows(piece), upload(piece.means, self._device), targets, piece.weights, held)

    def _forward(self, piece: Batch | _Piece, weight: float) -> tuple[Tensor, Tensor | None]:
        loaded = self._loaded(piece) if isinstance(piece, Batch) else piece
        with runtime.autocast(self._limits.precision, self._device):
            rows, moments = self._objective(*loaded)
        return rows * weight, None if moments is None else moments * weight

    @torch.no_grad()
    def _whole_moments(self, weighted: list[tuple[Any, float]]) -> Tensor:
        """Losses that compare rows need the whole batch's sums before any piece's gradient can be taken."""
        moments: list[Any] = [self._forward(piece, weight)[1] for piece, weight in weighted]
        return runtime.add_up(torch.stack(moments).sum(0))
