"""One optimiser step on a global batch, divided among processes and accumulation steps.

It never waits for a GPU.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckpd_fast import runtime
from ckpd_fast.config.schema import RuntimeSettings, Schedule
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.training.batches import Batch
from ckpd_fast.training.graphs import Graphed
from ckpd_fast.training.objective import Loaded, Objective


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
        self, objective: Objective, groups: list[dict[str, Any]], schedule: Schedule, limits: RuntimeSettings
    ) -> None:
        classifier = objective.classifier
        self._objective, self._schedule, self._limits = objective, schedule, limits
        self._head, self._device = classifier.head, classifier.backbone.device
        self.parameters: list[nn.Parameter] = [parameter for group in groups for parameter in group["params"]]
        s = schedule
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(groups, momentum=s.momentum, weight_decay=s.weight_decay, fused=True)
            if s.optimizer == "sgd"
            else torch.optim.AdamW(groups, betas=(s.momentum, 0.999), weight_decay=s.weight_decay, fused=True)
        )
        self._loss: Any = objective
        self._no_sync: Any = nullcontext
        if runtime.world_size() > 1:
            self._loss = DistributedDataParallel(objective, broadcast_buffers=False)
            self._no_sync = self._loss.no_sync
        if limits.compile:
            self._loss = torch.compile(self._loss)
        # Loss terms are users' code, whose Python a graph would run only once.
        recordable = self._head.recordable and not objective.terms and runtime.world_size() == 1
        graphs = limits.cuda_graph and not limits.compile and recordable and self._device.type == "cuda"
        self._graphed = Graphed(self._gradients, self._device) if graphs else None
        # Losses that compare rows are cut only as far as the settings ask.
        self._most_images, self._patches = limits.micro_batch, classifier.backbone.grid**2
        if not (self._head.couples_rows or objective.terms):
            self._most_images = classifier.backbone.chunk_size(limits.micro_batch, gradients=True)

    def __call__(self, batch: Batch, lr_scale: float) -> Tensor:
        """Take the step. Returns this rank's part of the batch's loss."""
        ranks = runtime.world_size()
        most = self._most_images
        if batch.patches is not None:
            # A piece is bounded by its tokens, so it holds more images when they have fewer patches.
            most = min(self._limits.micro_batch, most * self._patches // batch.patches.shape[1])
        turns = math.ceil(batch.images / (ranks * (most // 2 * 2)))
        pieces = [batch.piece(runtime.rank() * turns + turn, ranks * turns) for turn in range(turns)]
        # With more ranks than pairs of rows, an idle rank still has to join the backward pass: it runs with weight 0.
        weighted = [(piece, 1.0) if len(piece) else (batch.part(slice(0, 1), slice(0, 0)), 0.0) for piece in pieces]
        if self._graphed:
            loaded = [(self._objective.load(piece), weight) for piece, weight in weighted]
            total, gradients = self._graphed(loaded, len(batch))
        else:
            total, gradients = self._gradients(weighted, len(batch))

        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_scale
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.clone()

    def close(self) -> None:
        """Free the CUDA graph now. It refers back to this object, so it would hold a step's memory until collected."""
        self._graphed = None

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

    def _forward(self, piece: Batch | Loaded, weight: float) -> tuple[Tensor, Tensor | None]:
        loaded = self._objective.load(piece) if isinstance(piece, Batch) else piece
        with runtime.autocast(self._limits.precision, self._device):
            rows, moments = self._loss(*loaded)
        return rows * weight, None if moments is None else moments * weight

    @torch.no_grad()
    def _whole_moments(self, weighted: list[tuple[Any, float]]) -> Tensor:
        """Losses that compare rows need the whole batch's sums before any piece's gradient can be taken."""
        moments: list[Any] = [self._forward(piece, weight)[1] for piece, weight in weighted]
        return runtime.add_up(torch.stack(moments).sum(0))
