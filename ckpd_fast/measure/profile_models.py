"""The models that `ckpd profile` can be given by name, each with its batches."""

import re
import runpy
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast import limits
from ckpd_fast.data.folders import unlabelled
from ckpd_fast.models import load_backbone
from ckpd_fast.training.adaptation import adaptable_blocks

_IMAGES, _IMAGES_IN_A_BATCH = 60, 20
_SEQUENCES, _SEQUENCES_IN_A_BATCH = 8, 2
_CHARACTERS_FOR_A_TOKEN = 32  # far more than any tokenizer needs
_MOST_VALUES = 1 << 32


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    batches: Iterable[Any]
    layers: list[str] | None = None
    tokens: int | None = None
    """In each image or sequence."""


class Shapes(nn.Module):
    """Linear layers side by side. Each reads its own first channels of one input, so none shares statistics."""

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(d_in, d_out) for d_out, d_in in shapes)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([layer(x[..., : layer.weight.shape[1]]).mean() for layer in self.layers])  # type: ignore[index]


def of_shapes(texts: Sequence[str], repeat: int, images: int | None, tokens: int) -> Workload:
    """Random layers and inputs, for shapes typed as `OUTxIN`."""
    shapes = []
    for text in texts:
        if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*[xX×*,]\s*([1-9]\d*)\s*", text)):
            raise ValueError(f"--shape: expected OUTxIN, such as 3072x768, got {text!r}")
        shapes.append((int(match[1]), int(match[2])))
    images, width = images or _IMAGES, max(d_in for _, d_in in shapes)
    limits.check(
        "--shape: the layers and inputs",
        repeat * sum(o * i for o, i in shapes) + images * tokens * width,
        _MOST_VALUES,
        "values",
    )
    batches = torch.randn(images, tokens, width).split(_IMAGES_IN_A_BATCH)
    return Workload(Shapes(shapes * repeat).requires_grad_(False), batches, tokens=tokens)


def of_name(
    name: str, image_size: int | None, pretrained: bool, count: int | None, tokens: int, data: Path | None
) -> Workload:
    """`count` images or sequences: from `data`, or else noise."""
    source, _, rest = name.partition(":")
    if source not in ("hf", "timm", "open_clip") and (function := _function(name)):
        return _of_function(name, function)
    if source == "hf" and (config := _text_config(rest)):
        return _of_text(rest, config, pretrained, count or _SEQUENCES, tokens, data)
    return _of_backbone(name, image_size, pretrained, count or _IMAGES, data)


def _of_backbone(name: str, image_size: int | None, pretrained: bool, images: int, data: Path | None) -> Workload:
    """The layers of a backbone's blocks, on images spread evenly over the folder."""
    backbone = load_backbone(name, image_size, pretrained)
    limits.check("--images: the images", images * 3 * backbone.image_size**2, _MOST_VALUES, "values")
    if data is None:
        inputs = torch.rand(images, 3, backbone.image_size, backbone.image_size)
    else:
        samples = list(unlabelled([data]))
        inputs = backbone.preprocess.batch(samples[:: max(1, len(samples) // images)][:images]) / 255
    layers = [f"net.{name}.*" for name in adaptable_blocks(backbone)]
    return Workload(backbone, inputs.split(_IMAGES_IN_A_BATCH), layers, 1 + backbone.grid**2)


def _text_config(repository: str) -> Any:
    """None for anything but a text model. The loader of backbones then says what is wrong."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(repository)
    except (OSError, ValueError):
        return None
    return config if getattr(config, "vocab_size", None) and not hasattr(config, "vision_config") else None


def _of_text(repository: str, config: Any, pretrained: bool, count: int, tokens: int, data: Path | None) -> Workload:
    import transformers

    if tokens > (most := getattr(config, "max_position_embeddings", None) or tokens):
        raise ValueError(f"--tokens: {repository} takes at most {most}")
    limits.check("--images: the sequences", count * tokens, _MOST_VALUES, "values")
    ids = torch.randint(config.vocab_size, (count, tokens)) if data is None else _read(repository, data, count, tokens)
    causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    model = auto.from_pretrained(repository, dtype=torch.float32) if pretrained else auto.from_config(config).float()
    model.config.use_cache = False
    names = ["input_ids", *["labels"] * causal, *["decoder_input_ids"] * config.is_encoder_decoder]
    return Workload(model, [dict.fromkeys(names, batch) for batch in ids.split(_SEQUENCES_IN_A_BATCH)], tokens=tokens)


def _read(repository: str, path: Path, count: int, tokens: int) -> Tensor:
    """Up to `count` runs of tokens, from the start of a text file."""
    import transformers

    if not path.is_file():
        raise FileNotFoundError(f"--data: a text model takes a text file, and {path} is none")
    with path.open("rb") as file:
        start = file.read(_CHARACTERS_FOR_A_TOKEN * count * tokens)
    # Only the tokens' statistics matter here, so a byte in another encoding does no harm.
    text = start.decode("utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    ids = transformers.AutoTokenizer.from_pretrained(repository)(text.replace("\r\n", "\n"), verbose=False)["input_ids"]
    if not (count := min(count, len(ids) // tokens)):
        raise ValueError(f"--data: {path} has {len(ids)} tokens, and --tokens asks for {tokens} in a sequence")
    return torch.tensor(ids[: count * tokens]).view(count, tokens)


def _function(name: str) -> Any:
    """Of `FILE.py:FUNCTION`; None for a name of another form."""
    file, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"MODEL: name the function that returns the model and its batches, as in {name}:build")
    if not file.endswith(".py"):
        return None
    if not Path(file).is_file():
        raise FileNotFoundError(f"MODEL: there is no file {file}")
    sys.path.insert(0, str(Path(file).resolve().parent))
    if not callable(found := runpy.run_path(file).get(function)):
        raise ValueError(f"MODEL: {file} has no function {function!r}")
    return found


def _of_function(name: str, function: Any) -> Workload:
    made = function()
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ValueError(f"MODEL: {name} must return a pair: a torch.nn.Module and a list of batches")
    return Workload(made[0], [made[1]] if isinstance(made[1], Tensor | dict) else made[1])
