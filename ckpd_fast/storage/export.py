"""A trained model in formats that need no ckpd_fast."""

import copy
import dataclasses
import importlib.util
import io
import shutil
from pathlib import Path

import torch
from torch import Tensor, nn

from ckpd_fast import files
from ckpd_fast.models.heads import Head
from ckpd_fast.state import State

# It lies in the folder while the files move in, so that a repeat can tell a killed export from someone's files.
_UNFINISHED = ".unfinished-export"
_PARTS = ("classifier", "confidence")
_OURS = {"backbone", "classifier.json", *(f"{part}.{suffix}" for part in _PARTS for suffix in ("pt2", "onnx"))}


def check_destination(folder: Path, onnx: bool) -> None:
    """Refuse, before any work, an export that cannot be written."""
    if onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ValueError("ONNX export needs the onnx extra: pip install onnx onnxscript")
    leftovers = {_UNFINISHED, *_OURS} if (folder / _UNFINISHED).exists() else set()
    if folder.exists() and (not folder.is_dir() or {path.name for path in folder.iterdir()} - leftovers):
        raise FileExistsError(f"{folder} exists and is not an empty folder")


def export(state: State, confidence: nn.Module, folder: Path, onnx: bool) -> None:
    """Write `backbone/`, `classifier.json`, and the two programs as `.pt2` and, if asked, `.onnx`: all of them or none.

    `confidence` maps the classifier's scores to probabilities and to whether each image is of a known class. It is a
    program of its own, so that the classifier keeps its single output. Its buffers are repeated in the JSON file.
    """
    check_destination(folder, onnx)
    classifier, confidence = copy.deepcopy(state.classifier).cpu(), copy.deepcopy(confidence).cpu()
    del classifier.memory  # it holds training images
    _empty_unread_buffers(classifier.head)
    size = classifier.backbone.image_size
    description = {
        "classes": state.classes,
        "preprocessing": dataclasses.asdict(classifier.backbone.preprocess),
        "confidence": {name: values.tolist() for name, values in confidence.named_buffers()},
    }
    with files.drafting(folder.resolve()) as draft:
        (draft / "backbone").mkdir()
        classifier.backbone.export(draft / "backbone")
        images, scores = torch.rand(2, 3, size, size), torch.rand(2, len(state.classes))
        _write(classifier, images, draft / "classifier", ["images", "scores"] if onnx else None)
        _write(confidence, scores, draft / "confidence", ["scores", "probabilities", "known"] if onnx else None)
        files.write_json(draft / "classifier.json", description)
        # safetensors makes files that only their owner can read.
        for path in (draft / "backbone").iterdir():
            shutil.copymode(draft / "classifier.json", path)
        _move_in(draft, folder, onnx)
    (folder / _UNFINISHED).unlink()


def _empty_unread_buffers(head: Head) -> None:
    """What a head keeps for later sessions can be large, and can be the features of its training images."""
    program = torch.export.export(head, (torch.rand(2, *head.summary_shape),))
    unread = {node.name for node in program.graph.find_nodes(op="placeholder") if not node.users}
    for node, name in program.graph_signature.inputs_to_buffers.items():
        if node in unread:
            owner, _, attribute = name.rpartition(".")
            setattr(head.get_submodule(owner), attribute, head.get_buffer(name).new_empty(0))


def _write(module: nn.Module, example: Tensor, stem: Path, onnx_names: list[str] | None) -> None:
    """`onnx_names` are those of the input and then of the outputs."""
    program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    program.example_inputs = None
    # Each node's stack trace would name this machine's folders.
    for graph in (part.graph for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)
    # torch's own writer ends the process when the disk is full.
    torch.export.save(program, archive := io.BytesIO())
    stem.with_suffix(".pt2").write_bytes(archive.getbuffer())
    if onnx_names:
        path, inputs, outputs = stem.with_suffix(".onnx"), onnx_names[:1], onnx_names[1:]
        torch.onnx.export(
            program, (), path, input_names=inputs, output_names=outputs, external_data=False, verbose=False
        )


def _move_in(draft: Path, folder: Path, onnx: bool) -> None:
    # Again, since the folder may have been filled while the draft was written.
    check_destination(folder, onnx)
    folder.mkdir(exist_ok=True)
    (folder / _UNFINISHED).touch()
    shutil.rmtree(folder / "backbone", ignore_errors=True)
    for name in _OURS:
        (folder / name).unlink(missing_ok=True)
    for path in draft.iterdir():
        shutil.move(path, folder / path.name)
