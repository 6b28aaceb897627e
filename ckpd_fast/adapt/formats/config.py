"""What `adapter_config.json` means: the settings that are understood, each layer's scale, and the model's task."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ckpd_fast.adapt.formats.names import is_inside
from ckpd_fast.adapt.layers.find import find_layers

PEFT_VERSION = "0.22.0"
"""The version whose meaning of a file we write."""

# Any other setting must be off, since it may change what the weights mean.
_UNDERSTOOD = {
    # These say where the folder came from, or matter only while PEFT creates or trains an adapter.
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "fan_in_fan_out"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config", "merge_weights"),
    # These choose the tensors that the file has.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    # These are applied.
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights", "use_dora", "lora_bias"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
}
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
_CLASSIFIERS = ("classifier", "score", "pre_classifier")
HEADS = {"SEQ_CLS": _CLASSIFIERS, "TOKEN_CLS": _CLASSIFIERS, "QUESTION_ANS": ("qa_outputs",)}
"""The modules that PEFT requires in the file of such a task."""


def check_understood(folder: Path, config: Mapping[str, Any]) -> None:
    if config["peft_type"] != "LORA":
        raise ValueError(f"{folder} is no plain LoRA: it has {config['peft_type']}")
    if unknown := [key for key, value in config.items() if value and key not in _UNDERSTOOD]:
        raise ValueError(
            f"{folder} is no plain LoRA: it has {', '.join(unknown)}, which load_adapter cannot apply. A setting that "
            "has no effect on the outputs can be removed from adapter_config.json"
        )
    if (start := config.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
        raise ValueError(
            f"{folder} starts from {start}, which is not known to leave the base weights alone; have PEFT convert it "
            "to LoRA, with save_pretrained(path_initial_model_for_weight_conversion=...)"
        )


def rank_and_scale(config: Mapping[str, Any], *names: str) -> tuple[int, float]:
    """Of a module with these names: the one that it was saved under, and the one that it has now."""

    def setting(name: str, patterns: str) -> Any:
        pairs = (config.get(patterns) or {}).items()
        matching = (value for each in names for key, value in pairs if re.fullmatch(rf"(.*\.)?({key})", each))
        return next(matching, config[name])

    rank = setting("r", "rank_pattern")
    if rank <= 0:
        return rank, 0.0
    return rank, setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)


def doubles_attention_output(config: Mapping[str, Any]) -> bool:
    """PEFT applied the LoRA of `nn.MultiheadAttention`'s output twice until 0.22, or 0.21.1 in development builds."""
    version = (config.get("peft_version") or "0").partition("@")[0].partition("+")[0]
    numbers = re.match(r"v?([\d.]*)", version)
    release = (*map(int, re.findall(r"\d+", numbers[1] if numbers else "")), 0, 0)[:3]
    return release < ((0, 21, 1) if "dev" in version else (0, 22, 0))


def task_of(model: Any) -> str | None:
    """PEFT's name for what a text model of transformers does. Its wrappers for tasks take no other model."""
    if getattr(model, "main_input_name", None) != "input_ids":
        return None
    name = type(model).__name__
    if name.endswith("ForConditionalGeneration") and model.config.is_encoder_decoder:
        return "SEQ_2_SEQ_LM"
    task = next((task for ending, task in _TASKS.items() if name.endswith(ending)), "")
    # With a task, PEFT wants the head whole, which a quantised one cannot be.
    packed = any(layer.packed and is_inside(key, HEADS.get(task, ())) for key, layer in find_layers(model).items())
    return task if task and not packed else None


def describe(model: nn.Module) -> dict[str, Any]:
    """The settings from which `AutoPeftModel` and its relatives load the base model."""
    # FSDP gives the model a class of its own.
    task, kind = task_of(model), next(each for each in type(model).__mro__ if not each.__name__.startswith("FSDP"))
    return {
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "task_type": task,
        "auto_mapping": None if task else {"base_model_class": kind.__name__, "parent_library": kind.__module__},
        "inference_mode": True,
    }
