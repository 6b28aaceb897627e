"""Held-out loss after training with and without `patch`, from the same start and on the same batches.

    python -m bench.patch_loss text|images [--steps 200] [--seeds 1] [--store FILE]

SmolLM2-135M learns Python's reference manual, and DINOv2-small learns handwritten digits, with LoRA of rank 16.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.nn.functional as F
import transformers

import ckpd_fast as ckpd
from bench.pages import stored as pages
from bench.store import commit
from ckpd_fast.files import write_json


def text():
    """The model, batches to train on, and held-out ones."""
    name = "HuggingFaceTB/SmolLM2-135M"
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        " ".join(topics["specialnames"].split() + topics["compound"].split() + topics["string-methods"].split())
    ).input_ids
    parts = torch.tensor(ids[: len(ids) // 128 * 128]).view(-1, 1, 128)
    batches = [{"input_ids": x, "labels": x} for x in parts]
    trained = [batch for number, batch in enumerate(batches) if number % 12]
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), trained, batches[::12]


def images():
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = F.interpolate(pixels.float().view(-1, 1, 8, 8) / 8 - 1, 56, mode="bilinear").expand(-1, 3, -1, -1)
    batches = [{"pixel_values": x, "labels": y} for x, y in zip(pixels[:1792].split(8), labels.split(8), strict=False)]
    model = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=10)
    return model, batches[:160], batches[160:]


def run(task, steps, seed, patched):
    torch.manual_seed(seed)
    model, batches, held_out = task()
    kind = {"modules_to_save": ["classifier"]} if task is images else {}
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", **kind))
    order = torch.cat([torch.randperm(len(batches)) for _ in range(steps // len(batches) + 1)])[:steps]
    if patched:
        ckpd.patch(model, batches)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    for number in order:
        optimizer.zero_grad()
        model.train()(**batches[number]).loss.backward()
        optimizer.step()
        schedule.step()

    @torch.no_grad()
    def loss():
        return float(torch.stack([model.eval()(**batch).loss for batch in held_out]).mean())

    if not patched:
        return {"unpatched": loss()}
    found = {"patched": loss()}
    ckpd.unpatch(model)
    return found | {"trained patched, scored unpatched": loss()}


def table():
    names = {"text": "SmolLM2-135M on Python's manual", "images": "DINOv2-small on handwritten digits"}
    rows = []
    for task, name in names.items():
        stored = pages.read("whole/patch-loss")[task]
        losses = (
            [run[key] for run in stored["runs"]]
            for key in ("unpatched", "patched", "trained patched, scored unpatched")
        )
        rows.append([name, stored["steps"], *(", ".join(f"{loss:.3f}" for loss in column) for column in losses)])
    return pages.table(
        ["Loss for each seed", "Steps", "Unpatched", "Patched", "Trained patched, scored unpatched"], rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["text", "images"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--store", type=Path, metavar="FILE")
    options = parser.parse_args()
    task, runs = {"text": text, "images": images}[options.task], []
    for seed in range(options.seeds):
        runs.append(run(task, options.steps, seed, True) | run(task, options.steps, seed, False))
        print(f"seed {seed}: {runs[-1]}", flush=True)
    if options.store:
        earlier = json.loads(options.store.read_bytes()) if options.store.exists() else {}
        write_json(options.store, earlier | {options.task: {"steps": options.steps, "commit": commit(), "runs": runs}})


if __name__ == "__main__":
    main()
