"""Teach distilgpt2 Python code under `Trainer`, and see what that costs on English prose, beside PEFT's CorDA and LoRA.

    python examples/language_model.py [--lr RATE ...] [--store FILE]

A higher learning rate learns more and forgets more under every method, so one rate decides nothing. Each method is
trained at several, on the same layers, rank, batches and steps, and both losses are taken on text that was held out.
The texts come with Python: the code is its standard library, and the prose is its built-in help.
"""

import argparse
import copy
import json
import platform
import re
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

import ckpd_fast as ckpd

MODEL, RANK, LENGTH, BATCH = "distilbert/distilgpt2", 32, 128, 2
LORA = {"r": RANK, "lora_alpha": RANK, "fan_in_fan_out": True}


def ours(model, layers, prose):
    body = model.transformer  # the output layer is not adapted, so calibration can leave it out
    stats = ckpd.calibrate(body, prose.split(4), [name.removeprefix("transformer.") for name in layers], scaling="max")
    ckpd.inject(body, ckpd.decompose(body, stats, RANK, top_k=None), freeze=True)
    return model


def corda(model, layers, prose):
    options = {"init_lora_weights": "corda", "corda_config": CordaConfig(corda_method="kpm")}
    config = LoraConfig(target_modules=layers, **LORA, **options)

    @torch.no_grad()
    def run_model():
        for row in prose.split(1):  # its hook takes one sequence a call
            model.transformer(row)

    preprocess_corda(model, config, run_model)
    return get_peft_model(model, config)


def lora(model, layers, prose):
    return get_peft_model(model, LoraConfig(target_modules=layers, **LORA))


METHODS = {"ckpd_fast": ours, "PEFT CorDA": corda, "PEFT LoRA": lora}


def read_texts(steps, modules=("calendar", "tarfile"), topic="types"):
    """Rows of tokens: code to train on, prose to calibrate on, and held-out rows of each."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, model_max_length=10**9)

    def rows(texts, count):
        tokens = torch.tensor(tokenizer("\n".join(texts)).input_ids)
        whole = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
        return whole[torch.linspace(0, len(whole) - 1, count).long()]

    def code(*names):
        return [Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text("utf-8") for name in names]

    def prose(*names):
        return [" ".join(topics[name].split()) for name in names]

    held_out = {"new": rows(code(*modules), 12), "old": rows(prose(topic), 12)}
    train = rows(code("argparse", "ast", "configparser", "shutil"), steps * BATCH)
    return train, rows(prose("execmodel", "objects", "comparisons"), 32), held_out


@torch.no_grad()
def losses(model, held_out):
    model.eval()
    rows = {name: ids.to(model.device) for name, ids in held_out.items()}
    return {name: model(ids, labels=ids).loss.item() for name, ids in rows.items()}


def trained(model, rows, steps, rate):
    with tempfile.TemporaryDirectory() as folder:
        schedule = {"max_steps": steps, "learning_rate": rate, "per_device_train_batch_size": BATCH}
        arguments = TrainingArguments(folder, save_strategy="no", report_to=[], disable_tqdm=True, **schedule)
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return model


def compare(options):
    code, prose, held_out = read_texts(options.steps)
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    linear = [name for name, _ in original.named_modules() if name.endswith(("c_attn", "c_proj", "c_fc"))]
    layers = [name for name in linear if re.search(options.layers, name)]
    before, runs = losses(original, held_out), []
    print(f"before training: loss on code {before['new']:.3f}, on prose {before['old']:.3f}", flush=True)
    for method, adapt in METHODS.items():
        torch.manual_seed(0)
        start = adapt(copy.deepcopy(original), layers, prose)
        for rate in options.lr:
            after = losses(trained(copy.deepcopy(start), code, options.steps, rate), held_out)
            runs.append({"method": method, "rate": rate, **after})
            print(f"{method} at {rate:g}: loss on code {after['new']:.3f}, on prose {after['old']:.3f}", flush=True)
    work = {"model": MODEL, "layers": len(layers), "rank": RANK, "steps": options.steps, "tokens": BATCH * LENGTH}
    return {**work, "python": platform.python_version(), "before": before, "runs": runs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", default=r"\.h\.[345]\.", help="adapt only the layers whose names match")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--lr", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3, 1e-2], help="the learning rates")
    parser.add_argument("--store", type=Path, metavar="FILE")
    options = parser.parse_args()
    results = compare(options)
    if options.store:
        options.store.write_text(json.dumps(results, indent=1) + "\n")
