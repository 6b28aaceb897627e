"""Teach SmolLM2 one text under `Trainer`, and see what that costs on an unrelated one, beside PEFT's LoRA and CorDA.

    python examples/language_model.py [--layers REGEX] [--store FILE]

Each method runs in a process of its own, on the same layers, rank, replay and steps. Set-up is all that lies between
the loaded model and the first step. The texts come with Python: it learns the start of the licence, replays the help
on statements, and is also scored on the help on data types.
"""

import argparse
import json
import multiprocessing
import re
import resource
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

import ckpd_fast as ckpd

MODEL, RANK, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 128


def ours(model, layers, replay):
    stats = ckpd.calibrate(
        model.model, replay.split(4), [name.removeprefix("model.") for name in layers], scaling="max"
    )
    ckpd.inject(model.model, ckpd.decompose(model.model, stats, RANK, top_k=None), freeze=True)
    return model


def lora(model, layers, replay):
    return get_peft_model(model, LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers))


def corda(model, layers, replay):
    options = {"init_lora_weights": "corda", "corda_config": CordaConfig(corda_method="kpm")}
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers, **options)

    @torch.no_grad()
    def run_model():
        for row in replay.split(1):  # its hook takes one sequence a call
            model.model(row)

    preprocess_corda(model, config, run_model)
    return get_peft_model(model, config)


METHODS = {"ckpd_fast": ours, "PEFT CorDA": corda, "PEFT LoRA": lora}


def measure(method, options):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def rows(text, count):
        return torch.tensor(tokenizer(" ".join(text.split())[: 12 * count * LENGTH]).input_ids[: count * LENGTH]).view(
            count, -1
        )

    new = rows(Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text("utf-8"), 4)
    replay, unrelated = rows(topics["compound"], 16), rows(topics["types"], 4)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    @torch.no_grad()
    def losses():
        return [model.eval()(ids.to(model.device), labels=ids.to(model.device)).loss.item() for ids in (new, unrelated)]

    before, start = losses(), time.perf_counter()
    layers = [name for name, _ in model.named_modules() if name.endswith("_proj") and re.search(options.layers, name)]
    model = METHODS[method](model, layers, replay)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    with tempfile.TemporaryDirectory() as folder:
        schedule = {"max_steps": options.steps, "learning_rate": options.lr, "per_device_train_batch_size": 1}
        arguments = TrainingArguments(folder, save_strategy="no", report_to=[], disable_tqdm=True, **schedule)
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in new])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return {"layers": len(layers), "seconds": seconds, "peak_mb": peak, "before": before, "after": losses()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", default="", help="adapt only the layers whose names match")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--store", type=Path, metavar="FILE")
    options, results = parser.parse_args(), {}
    for method in METHODS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = results[method] = process.submit(measure, method, options).result()
        new, unrelated = (f"{a:.2f} to {b:.2f}" for a, b in zip(found["before"], found["after"], strict=True))
        print(f"{method}: set-up {found['seconds']:.1f} s, peak {found['peak_mb']:.0f} MB;", end=" ")
        print(f"loss on the new text {new}, on the unrelated one {unrelated}", flush=True)
    if options.store:
        options.store.write_text(json.dumps(results, indent=1) + "\n")
