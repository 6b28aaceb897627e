"""Vision transformers from transformers, timm and open_clip behind one interface."""

from ckpd_fast.models.backbones.backbone import Backbone, BackboneSpec
from ckpd_fast.models.backbones.from_open_clip import OpenClipBackbone
from ckpd_fast.models.backbones.from_timm import TimmBackbone
from ckpd_fast.models.backbones.from_transformers import TransformersBackbone

__all__ = ["Backbone", "BackboneSpec", "load_backbone", "rebuild_backbone"]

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
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"backbone {name!r} could not be loaded: {error}") from error
    backbone.check_stages()
    return backbone


def rebuild_backbone(spec: BackboneSpec) -> Backbone:
    """The architecture that `spec` describes, with unset weights. Reads no file and no network."""
    return _LIBRARIES[spec.name.partition(":")[0]].rebuild(spec)
