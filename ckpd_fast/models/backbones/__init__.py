"""Vision models from transformers, timm and open_clip behind one interface."""

import glob
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError

from safetensors import SafetensorError, safe_open

from ckpd_fast.models.backbones import transformers_families  # noqa: F401 (its classes enter their table)
from ckpd_fast.models.backbones.backbone import Backbone, BackboneSpec
from ckpd_fast.models.backbones.from_open_clip import OpenClipBackbone
from ckpd_fast.models.backbones.from_timm import TimmBackbone
from ckpd_fast.models.backbones.from_transformers import TransformersBackbone
from ckpd_fast.models.backbones.standalone import Standalone, stands_alone

__all__ = ["Backbone", "BackboneSpec", "Standalone", "load_backbone", "rebuild_backbone", "stands_alone"]

_LIBRARIES: dict[str, type[Backbone]] = {
    "hf": TransformersBackbone,
    "timm": TimmBackbone,
    "open_clip": OpenClipBackbone,
}


def load_backbone(name: str, image_size: int | None = None, pretrained: bool = True) -> Backbone:
    """Fetch `hf:REPO_OR_FOLDER`, `timm:MODEL` or `open_clip:MODEL/TAG`, frozen and in eval mode."""
    library, _, source = name.partition(":")
    if library not in _LIBRARIES or not source:
        raise ValueError(f"backbone {name!r}: expected hf:REPO_OR_FOLDER, timm:MODEL or open_clip:MODEL/TAG")
    try:
        backbone = _LIBRARIES[library].fetch(name, source, image_size, pretrained)
    except (OSError, RuntimeError, ValueError, EOFError, SafetensorError, UnpicklingError) as error:
        damaged = "".join(f"{path} is damaged or truncated: " for path in _damaged_files(source))
        raise ValueError(f"backbone {name!r} could not be loaded: {damaged}{error}") from error
    backbone.check_stages()
    return backbone


def _damaged_files(source: str) -> Iterator[Path]:
    """Those in the model's folder, or in its part of the hub's cache. The libraries' errors do not name them."""
    from huggingface_hub.constants import HF_HUB_CACHE

    place = source.removeprefix("local-dir:").removeprefix("hf-hub:")
    cached = Path(HF_HUB_CACHE).glob(f"models--*{glob.escape(place.strip('/').replace('/', '--'))}/snapshots/*/*")
    for path in Path(place).iterdir() if Path(place).is_dir() else cached:
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "pt")
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix in (".bin", ".pt", ".pth"):
                zipfile.ZipFile(path).close()
        except (SafetensorError, ValueError, zipfile.BadZipFile):
            yield path


def rebuild_backbone(spec: BackboneSpec) -> Backbone:
    """The architecture that `spec` describes, with unset weights. Reads no file and no network."""
    return _LIBRARIES[spec.name.partition(":")[0]].rebuild(spec)
