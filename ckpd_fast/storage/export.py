"""A trained model in formats that need no ckpd_fast."""

import copy
import dataclasses
import importlib.util
import io
from pathlib import Path
from typing import Any

import torch

from ckpd_fast import files
from ckpd_fast.state import State


def export(state: State, folder: Path, onnx: bool) -> None:
    """Write `backbone/`, `classifier.pt2`, `classifier.json` and, if asked, `classifier.onnx`: all of them or none."""
    if onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ValueError("ONNX export needs the onnx extra: pip install onnx onnxscript")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder")
    classifier = copy.deepcopy(state.classifier).cpu()
    del classifier.memory  # it holds training images
    size = classifier.backbone.image_size
    program = torch.export.export(
        classifier, (torch.rand(2, 3, size, size),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    program.example_inputs = None

    with files.drafting(folder.resolve()) as draft:
        (draft / "backbone").mkdir()
        classifier.backbone.export(draft / "backbone")
        # torch's own writer ends the process when the disk is full.
        torch.export.save(program, archive := io.BytesIO())
        (draft / "classifier.pt2").write_bytes(archive.getbuffer())
        if onnx:
            options: dict[str, Any] = {"input_names": ["images"], "output_names": ["scores"], "verbose": False}
            torch.onnx.export(program, (), draft / "classifier.onnx", external_data=False, **options)
        prepare = dataclasses.asdict(classifier.backbone.preprocess)
        files.write_json(draft / "classifier.json", {"classes": state.classes, "preprocessing": prepare})
        folder.mkdir(exist_ok=True)
        for path in draft.iterdir():
            path.rename(folder / path.name)
