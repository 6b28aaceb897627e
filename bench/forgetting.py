"""What a plain AdamW loop learns and forgets with guarded adapters and with LoRA, with no rehearsal.

    python -m bench.forgetting signs letters text --old cifar100/val --domains domains

Both methods adapt every linear layer of the blocks at rank 16, on the same batches. Each run is stored as it comes,
and the same command goes on from there.
"""

import argparse
import copy
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, get_linear_schedule_with_warmup

import ckpd_fast as ckpd
from bench.pages.stored import RESULTS
from ckpd_fast.files import read_json, write_json
from examples import language_model

METHODS, RATES = ("guarded", "lora"), (5e-4, 1e-3, 2e-3, 4e-3)
SEEDS, RANK = (0, 1, 2), 16


class Images:
    """DINOv2-small learns one domain's classes from five images each, and should keep CIFAR-100's features."""

    steps, layers = 40, ("encoder.*",)

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
        old = [sorted(folder.iterdir()) for folder in sorted(options.old.iterdir())[:60]]
        self.calibration = _pixels([path for paths in old for path in paths[:2]]).split(16)
        self._old = _pixels([paths[5 if options.split == "val" else 6] for paths in old])
        (self._x, self._y), self._scored = (_labelled(options.domains, name, part) for part in ("train", options.split))
        with torch.no_grad():
            self._kept, self._head = _features(self.model, self._old), self._class_means(self.model)

    def _class_means(self, model: nn.Module) -> Tensor:
        return _features(model, self._x).view(int(self._y[-1]) + 1, 5, -1).mean(1)

    def losses(self, model: nn.Module, generator: torch.Generator) -> Iterator[Tensor]:
        for _ in range(self.steps):
            rows = torch.randperm(len(self._x), generator=generator)[:16]
            yield F.cross_entropy(_logits(_features(model, self._x[rows]), self._head), self._y[rows])

    def scores(self, model: nn.Module) -> dict[str, float]:
        """The class means are taken again, from the trained features."""
        logits, labels = _logits(_features(model, self._scored[0]), self._class_means(model)), self._scored[1]
        drift = 1 - F.cosine_similarity(_features(model, self._old), self._kept).mean()
        accuracy = 100 * (logits.argmax(1) == labels).float().mean()
        return {"new": float(F.cross_entropy(logits, labels)), "old": float(drift), "accuracy": float(accuracy)}


class Text:
    """distilgpt2 learns Python code, and should keep its loss on English prose."""

    steps, layers = 32, ("*.h.*",)

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(language_model.MODEL).eval()
        others = {} if options.split == "val" else {"modules": ("smtplib", "zipfile"), "topic": "specialnames"}
        self._code, prose, self._held_out = language_model.read_texts(self.steps, **others)
        self.calibration = prose.split(4)

    def losses(self, model: nn.Module, generator: torch.Generator) -> Iterator[Tensor]:
        for ids in self._code[torch.randperm(len(self._code), generator=generator)].split(2):
            yield model(ids, labels=ids).loss

    def scores(self, model: nn.Module) -> dict[str, float]:
        return {
            name: statistics.fmean(float(model(x, labels=x).loss) for x in ids.split(2))
            for name, ids in self._held_out.items()
        }


def _pixels(paths: list[Path]) -> Tensor:
    images = np.stack([Image.open(path).convert("RGB").resize((84, 84), Image.BICUBIC) for path in paths])
    return ((torch.from_numpy(images) / 255 - torch.tensor([0.485, 0.456, 0.406])) / 0.226).permute(0, 3, 1, 2)


def _labelled(domains: Path, name: str, part: str) -> tuple[Tensor, Tensor]:
    classes = [sorted(folder.iterdir())[:10] for folder in sorted(domains.glob(f"*-{name}/{part}/*"))]
    labels = [label for label, paths in enumerate(classes) for _ in paths]
    return _pixels([path for paths in classes for path in paths]), torch.tensor(labels)


def _features(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(part).pooler_output for part in images.split(32)])


def _logits(features: Tensor, means: Tensor) -> Tensor:
    return 10 * F.normalize(features - means.mean(0)) @ F.normalize(means - means.mean(0)).T


def run(task: Any, plan: ckpd.Plan, rate: float, seed: int) -> dict[str, float]:
    ckpd.inject(model := copy.deepcopy(task.model), plan, freeze=True)
    if isinstance(task, Text):  # its output layer would take most of the time
        ckpd.patch(model, task.calibration[:1])
    optimizer = torch.optim.AdamW(ckpd.adapter_parameters(model), rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, task.steps // 8, task.steps)
    for loss in task.losses(model, torch.Generator().manual_seed(seed)):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    ckpd.unpatch(model)
    with torch.no_grad():
        return task.scores(model)


def study(name: str, options: argparse.Namespace) -> None:
    task, path = (Text if name == "text" else Images)(name, options), options.store / f"forgetting-{name}.json"
    with torch.no_grad():
        stored = {"split": options.split, "before": task.scores(task.model), "runs": []}
    stored = read_json(path, ["runs"]) if path.exists() else stored
    stats = ckpd.calibrate(task.model, task.calibration, task.layers)
    for seed in SEEDS:
        for method in METHODS:
            done = {each["rate"] for each in stored["runs"] if (each["method"], each["seed"]) == (method, seed)}
            if todo := [rate for rate in RATES if rate not in done]:
                plan = ckpd.decompose(task.model, stats, RANK, None, method=method, seed=seed)
            for rate in todo:
                stored["runs"].append({"method": method, "rate": rate, "seed": seed, **run(task, plan, rate, seed)})
                write_json(path, stored)
                print(name, stored["runs"][-1], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="+", help="`text`, or the end of the name of a session in --domains")
    parser.add_argument("--old", type=Path, help="class folders of CIFAR-100, with at least seven images each")
    parser.add_argument("--domains", type=Path, help="sessions such as 1-signs, each with train, val and test")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--store", type=Path, default=RESULTS / "whole")
    arguments = parser.parse_args()
    for each in arguments.tasks:
        study(each, arguments)
