"""Every setting and its range. `docs/settings.md` says what each one does.

Names of methods, scores, heads and loss terms are plain text here. Their tables check them, so that a stored model
opens without the file that registered a method which it no longer needs.
"""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

Precision = Literal["auto", "fp32", "bf16", "int8"]
Share = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    # A mistyped key is an error, and `name=2024` on a command line is still a name.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class DataSettings(Settings):
    name: str = "custom"
    root: str | None = None
    splits: str | None = None
    then: list[str] = []
    eval: Literal["val", "test"] = "test"
    base_classes: Annotated[int, Field(ge=2)] = 60
    way: PositiveInt = 5
    shot: PositiveInt | None = 5
    order_seed: int | None = None
    pilot_seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    max_sessions: PositiveInt | None = None
    base_images: PositiveInt | None = None
    eval_images: PositiveInt | None = None
    exemplars: PositiveInt = 1


class EtfSettings(Settings):
    block: Literal["ss2d", "ssm"] = "ss2d"
    hidden: PositiveInt = 1536
    width: Annotated[int, Field(ge=2)] = 1024
    states: PositiveInt = 256
    delta_rank: PositiveInt = 256
    vertices: Annotated[int, Field(ge=2)] = 100
    dr_weight: PositiveFloat = 10.0
    balance: bool = False
    settled_lr_scale: NonNegativeFloat = 0.1
    suppress_base: NonNegativeFloat = 0.0
    excite_novel: NonNegativeFloat = 0.0
    separate: NonNegativeFloat = 0.0


class PrototypeSettings(Settings):
    shrinkage: PositiveFloat = 1.0
    debias: Share = 0.0
    temperature: PositiveFloat = 16.0
    between: NonNegativeFloat = 0.0
    patch_weight: NonNegativeFloat = 1.0


class RivalSettings(Settings):
    shrinkage: PositiveFloat = 100.0
    width: PositiveInt = 5000


class AugmentSettings(Settings):
    views: NonNegativeInt = 0
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    flip: bool = False
    jitter: Share = 0.0
    cutout: Share = 0.0
    mixup: NonNegativeFloat = 0.0
    warp: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    @property
    def fixed_views(self) -> int:
        """How many views each image has, counting itself; 0 if every step draws new ones."""
        if self.mixup:
            return 0
        return self.views if self.crop < 1 or any((self.flip, self.jitter, self.cutout, self.warp)) else 1


class BackboneSettings(Settings):
    name: str = "hf:facebook/dinov2-small"
    image_size: PositiveInt | None = None
    crop: Annotated[float, Field(gt=0, le=1)] | None = None
    pretrained: bool = True


class Schedule(Settings):
    epochs: NonNegativeFloat = 0
    steps: NonNegativeInt = 0
    batch: PositiveInt = 32
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: NonNegativeFloat = 0.01
    backbone_lr: NonNegativeFloat = 0.001
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 5e-4
    warmup: Share = 0.05
    clip: PositiveFloat | None = None
    augment: AugmentSettings = AugmentSettings()
    losses: dict[str, float] = {}


class BaseSchedule(Schedule):
    blocks: NonNegativeInt = 1
    seed: NonNegativeInt | None = None
    focus: Annotated[float, Field(gt=0, le=1)] = 1.0
    remember: PositiveInt | None = None
    focus_after: Share = 0.0
    max_epochs: PositiveFloat | None = None
    hold_out: Annotated[float, Field(ge=0, le=0.5)] = 0.0


class SessionSchedule(Schedule):
    means: NonNegativeInt = 0
    base_weight: PositiveInt = 1
    novel_weight: PositiveInt = 1
    replay: NonNegativeInt | None = None
    nearest: Share = 0.0
    distill: NonNegativeFloat = 0.0
    whiten: NonNegativeFloat = 0.0
    margin: float | None = None
    full_memory: PositiveInt = 1
    exemplars: PositiveInt = 1
    exemplars_mb: NonNegativeInt = 64


class AdaptSettings(Settings):
    method: str = "ckpd"
    rank: PositiveInt = 128
    top_k: PositiveInt | None = 6
    select: str | list[str] = "asr"
    layers: list[str] | None = None
    adaptive_rank: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    scaling: Literal["paper", "max"] = "paper"
    damping: NonNegativeFloat = 0.01
    blocks: PositiveInt | None = None
    contrast: bool = False
    fixed_a: bool = False


class RuntimeSettings(Settings):
    device: str = "auto"
    precision: Precision = "auto"
    eval_precision: Precision = "fp32"
    micro_batch: Annotated[int, Field(ge=2)] = 64
    cache_mb: NonNegativeInt = 2048
    compile: bool = False
    cuda_graph: bool = True
    checkpoint_seconds: NonNegativeFloat = 60


class Config(Settings):
    name: str = "custom"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    head: str = "etf"
    data: DataSettings = DataSettings()
    backbone: BackboneSettings = BackboneSettings()
    etf: EtfSettings = EtfSettings()
    prototype: PrototypeSettings = PrototypeSettings()
    rival: RivalSettings = RivalSettings()
    base: BaseSchedule = BaseSchedule()
    session: SessionSchedule = SessionSchedule()
    adapt: AdaptSettings = AdaptSettings()
    runtime: RuntimeSettings = RuntimeSettings()

    @property
    def base_seed(self) -> int:
        return self.seed if self.base.seed is None else self.base.seed

    def identity(self, groups: set[str]) -> dict[str, Any]:
        """These groups as they enter a session's name.

        A setting that the first release lacked counts only where it is changed from its default, so that the
        checkpoints of every release resume.
        """
        return _without_later_defaults(self.model_dump(include=groups), Config().model_dump(), "")


def _without_later_defaults(tree: dict[str, Any], defaults: dict[str, Any], prefix: str) -> dict[str, Any]:
    kept = {}
    for key, value in tree.items():
        if isinstance(value, dict) and defaults[key]:
            if group := _without_later_defaults(value, defaults[key], f"{prefix}{key}."):
                kept[key] = group
        elif value != defaults[key] or key in _FIRST_RELEASE.get(prefix, "").split():
            kept[key] = value
    return kept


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


FIXED_BY_BASE = ("head", "backbone", "etf", "prototype", "rival", "base")
"""The settings that a base session uses up: they cannot change afterwards."""
