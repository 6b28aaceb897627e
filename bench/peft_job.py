"""The whole job as a user would write it with transformers and PEFT. `bench/job.py` runs it beside ours.

LoRA trains for one epoch against a cosine classifier, and classes are scored by their whitened means. Later sessions
either keep the backbone `frozen`, or train a `lora` on the shots and one stored image a class.
Only the list of files comes from ckpd_fast.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, get_cosine_schedule_with_warmup

from ckpd_fast.config.loading import load_config
from ckpd_fast.data.benchmark import load_benchmark
from ckpd_fast.runtime import autocast, pick_device

BASE_LR, SESSION_LR, SESSION_STEPS, RANK = 3e-4, 3e-5, 12, 16


class Job:
    def __init__(self, config):
        self.config, self.device = config, pick_device(config.runtime.device)
        source = config.backbone.name.removeprefix("hf:")
        processor = AutoImageProcessor.from_pretrained(source)
        self.mean, self.std = (
            torch.tensor(v, device=self.device).view(3, 1, 1) for v in (processor.image_mean, processor.image_std)
        )
        self.model = AutoModel.from_pretrained(source).to(self.device).eval()
        # On a CPU, small chunks are the faster ones for the peer too.
        self.chunk = 16 if self.device.type == "cpu" else 64
        self.classes = []

    def read(self, samples):
        size = (self.config.backbone.image_size,) * 2
        self.classes += sorted({sample.label for sample in samples} - set(self.classes))
        images = [np.array(Image.open(sample.source).convert("RGB").resize(size, Image.BICUBIC)) for sample in samples]
        labels = torch.tensor([self.classes.index(sample.label) for sample in samples], device=self.device)
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), labels

    def features(self, pixels, precision):
        with autocast(precision, self.device):
            tokens = self.model((pixels.to(self.device) / 255 - self.mean) / self.std).last_hidden_state.float()
        return F.normalize(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))

    @torch.no_grad()
    def embed(self, pixels, precision=None):
        return torch.cat(
            [self.features(part, precision or self.config.runtime.precision) for part in pixels.split(self.chunk)]
        )

    def fit(self, pixels, labels, whiten):
        features = self.embed(pixels)
        means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
        if whiten:
            values, vectors = torch.linalg.eigh((features - means[labels]).T.cov())
            self.centre, self.whitening = means.mean(0), vectors * (values + 0.5 * values.mean()).rsqrt()
        return self.project(means)

    def project(self, features):
        return F.normalize((features - self.centre) @ self.whitening)

    def train(self, pixels, labels, prototypes, steps, lr, head_lr):
        self.model = get_peft_model(self.model, LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
        prototypes = prototypes.clone().requires_grad_()
        adapters = [p for p in self.model.parameters() if p.requires_grad]
        groups = [{"params": adapters, "lr": lr}, {"params": [prototypes], "lr": head_lr}]
        optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
        schedule = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
        batch = self.config.base.batch
        order = torch.cat([torch.randperm(len(labels)) for _ in range(steps * batch // len(labels) + 1)])
        for rows in order.split(batch)[:steps]:
            images = torch.where(torch.rand(batch, 1, 1, 1) < 0.5, pixels[rows], pixels[rows].flip(3))
            cosines = self.project(self.features(images, self.config.runtime.precision)) @ F.normalize(prototypes).T
            F.cross_entropy(16 * cosines, labels[rows]).backward()
            torch.nn.utils.clip_grad_norm_(adapters, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        self.model = self.model.merge_and_unload()

    def accuracy(self, features, labels, prototypes):
        return 100 * float(((self.project(features) @ prototypes.T).argmax(1) == labels).float().mean())


def firsts(labels, count):
    return torch.cat([(labels == label).nonzero()[:count, 0] for label in labels.unique()]).cpu()


def main(variant, settings, out):
    torch.manual_seed(0)
    config = load_config(Path(__file__).with_suffix(".toml"), settings)
    benchmark, job = load_benchmark(config.data, config.seed), Job(config)
    (pixels, labels), *sessions = map(job.read, benchmark.sessions)
    held_out, exact = list(map(job.read, benchmark.held_out)), config.runtime.eval_precision

    start = job.fit(pixels[firsts(labels, 16)], labels[firsts(labels, 16)], whiten=True)
    steps = max(config.base.steps, -int(-config.base.epochs * len(labels) // config.base.batch))
    job.train(pixels, labels, start, steps, BASE_LR, config.base.lr)
    base = job.fit(pixels, labels, whiten=True)
    job.model.save_pretrained(out / "model")
    features, truth = job.embed(held_out[0][0], exact), held_out[0][1]
    accuracies, prototypes = [job.accuracy(features, truth, base)], base

    if variant == "frozen":
        for shots, scored in zip(sessions, held_out[1:], strict=True):
            prototypes = torch.cat([prototypes, job.fit(*shots, whiten=False)])
            features, truth = torch.cat([features, job.embed(scored[0], exact)]), torch.cat([truth, scored[1]])
            accuracies.append(job.accuracy(features, truth, prototypes))
    else:
        memory = pixels[firsts(labels, 1)], labels[firsts(labels, 1)]
        for number, shots in enumerate(sessions, 2):
            start = torch.cat([prototypes, job.fit(*shots, whiten=False)])
            job.train(*map(torch.cat, zip(shots, memory, strict=True)), start, SESSION_STEPS, SESSION_LR, 0.0)
            prototypes = torch.cat([prototypes, job.fit(*shots, whiten=False)])
            memory = [torch.cat([kept, new[firsts(shots[1], 1)]]) for kept, new in zip(memory, shots, strict=True)]
            job.model.save_pretrained(out / "model")
            scored, truth = map(torch.cat, zip(*held_out[:number], strict=True))
            accuracies.append(job.accuracy(job.embed(scored, exact), truth, prototypes))
    (out / "results.json").write_text(json.dumps({"average_accuracy": float(np.mean(accuracies))}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
