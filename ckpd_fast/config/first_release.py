"""The settings that the first release had. The names of stored sessions and checkpoints are hashes of them."""

from typing import Any

_SCHEDULE = "epochs steps batch optimizer lr backbone_lr momentum weight_decay warmup clip"
_FIRST_RELEASE = {
    "": "seed head",
    "backbone.": "name image_size crop pretrained",
    "etf.": "block hidden width states delta_rank vertices dr_weight balance settled_lr_scale suppress_base "
    "excite_novel separate",
    "prototype.": "shrinkage debias temperature",
    "base.": f"{_SCHEDULE} blocks seed",
    "session.": f"{_SCHEDULE} means base_weight novel_weight",
    **dict.fromkeys(("base.augment.", "session.augment."), "views crop flip jitter cutout mixup"),
    "adapt.": "method rank top_k select layers adaptive_rank dropout scaling damping",
}
"""A fact of the stored format, which never changes. A new setting's default must do what was done without it."""


def without_later_defaults(tree: dict[str, Any], defaults: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`tree` less each later setting that is at its default."""
    kept = {}
    for key, value in tree.items():
        if isinstance(value, dict) and defaults[key]:
            if group := without_later_defaults(value, defaults[key], f"{prefix}{key}."):
                kept[key] = group
        elif value != defaults[key] or key in _FIRST_RELEASE.get(prefix, "").split():
            kept[key] = value
    return kept
