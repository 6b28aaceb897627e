"""Every setting and its range, and when it is `Idle`. `docs/settings.md` says what each one does.

Names of methods, scores, heads and loss terms are plain text here. Their tables check them, so that a stored model
opens without the file that registered a method which it no longer needs.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PrivateAttr

from ckpd_fast import limits
from ckpd_fast.config.idle import Idle

Precision = Literal["auto", "fp32", "bf16", "int8"]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveInt = Annotated[int, Field(gt=0, le=limits.COUNT)]
NonNegativeInt = Annotated[int, Field(ge=0, le=limits.COUNT)]
Rows = Annotated[int, Field(ge=0, le=limits.BATCH)]
Width = Annotated[int, Field(gt=0, le=limits.WIDTH)]
States = Annotated[int, Field(gt=0, le=limits.STATES)]
Repeats = Annotated[int, Field(gt=0, le=limits.REPEATS)]


_BY_MEANS = ("prototype", "simplecil", "fecam", "ranpac")
_LISTED = Idle("the lists in data.splits decide the sessions", lambda c, g: g.splits)
_FOLDERS = Idle("the folders in data.then are the later sessions", lambda c, g: g.then)
_NO_STEPS = Idle("its steps and epochs are both 0, so nothing trains", lambda c, g: not (g.steps or g.epochs))
_FROZEN = Idle(
    "with adapt.method=freeze, this head has nothing to train in a later session",
    lambda c, g: g is c.session and c.adapt.method == "freeze" and c.head in _BY_MEANS,
)
_FIXED_BACKBONE = Idle(
    "the backbone is frozen, by base.blocks=0 or adapt.method=freeze",
    lambda c, g: c.adapt.method == "freeze" if g is c.session else not g.blocks,
)
_ETF = Idle("the etf head does not score by class means", lambda c, g: c.head == "etf")
_NO_MEANS = Idle("session.means is 0", lambda c, g: not g.means)
_NO_DROPPING = Idle("base.drop_patches is 0", lambda c, g: not g.drop_patches)
_NO_ADAPTERS = Idle("this adapt.method has no adapters", lambda c, g: g.method in ("freeze", "full"))
_NAMED = Idle("adapt.select names the layers", lambda c, g: not isinstance(g.select, str))

T = TypeVar("T")
Training = Annotated[T, _NO_STEPS, _FROZEN]
Adapting = Annotated[T, _NO_ADAPTERS]


def _only_for(*heads: str) -> Idle:
    return Idle(f"it is read only when head is {' or '.join(heads)}", lambda c, g: c.head not in heads)


class Settings(BaseModel):
    # A mistyped key is an error, and `name=2024` on a command line is still a name.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class DataSettings(Settings):
    name: str = "custom"
    root: str | None = None
    splits: str | None = None
    then: list[str] = []
    level: PositiveInt | None = None
    eval: Literal["val", "test"] = "test"
    base_classes: Annotated[int, Field(ge=2), _LISTED] = 60
    way: Annotated[PositiveInt, _LISTED, _FOLDERS] = 5
    shot: Annotated[PositiveInt | None, _LISTED, _FOLDERS] = 5
    order_seed: Annotated[int | None, _LISTED] = None
    pilot_seed: Annotated[
        Annotated[int, Field(ge=0, lt=2**32)] | None,
        _LISTED,
        Idle("data.order_seed decides the order", lambda c, g: g.order_seed is not None),
    ] = None
    max_sessions: PositiveInt | None = None
    base_images: PositiveInt | None = None
    eval_images: PositiveInt | None = None
    exemplars: PositiveInt = 1


class EtfSettings(Settings):
    block: Literal["ss2d", "ssm"] = "ss2d"
    hidden: Width = 1536
    width: Annotated[int, Field(ge=2, le=limits.WIDTH)] = 1024
    states: States = 256
    delta_rank: States = 256
    vertices: Annotated[int, Field(ge=2)] = 100
    dr_weight: PositiveFloat = 10.0
    settled_lr_scale: NonNegativeFloat = 0.1
    suppress_base: NonNegativeFloat = 0.0
    excite_novel: NonNegativeFloat = 0.0
    separate: NonNegativeFloat = 0.0
    class_weight: NonNegativeFloat = 0.0
    shrinkage: PositiveFloat | None = None


class PrototypeSettings(Settings):
    shrinkage: PositiveFloat = 1.0
    debias: Share = 0.0
    temperature: PositiveFloat = 16.0
    between: NonNegativeFloat = 0.0
    between_classes: PositiveInt = 1
    recentre: bool = False
    patch_weight: NonNegativeFloat = 1.0


class RivalSettings(Settings):
    shrinkage: Annotated[PositiveFloat, _only_for("fecam")] = 100.0
    width: Annotated[Width, _only_for("ranpac")] = 5000


class AugmentSettings(Settings):
    views: Annotated[
        int,
        Field(ge=0, le=limits.VIEWS),
        Idle("Mixup draws new views at every step", lambda c, g: g.mixup),
        Idle("no augmentation is on", lambda c, g: g.views > 1 == g.fixed_views),
    ] = 0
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
    image_size: Annotated[int, Field(gt=0, le=limits.IMAGE_SIZE)] | Literal["auto"] | None = None
    crop: Annotated[float, Field(gt=0, le=1)] | Literal["whole"] | None = "whole"
    pretrained: bool = True


class Schedule(Settings):
    epochs: Annotated[float, Field(ge=0, le=limits.EPOCHS)] = 0
    batch: Training[Annotated[int, Field(gt=0, le=limits.BATCH)]] = 32
    optimizer: Training[Literal["sgd", "adamw"]] = "sgd"
    lr: Annotated[
        Training[NonNegativeFloat],
        Idle(
            "this head has no weights that train after the base session; the adapters' rate is session.backbone_lr",
            lambda c, g: g is c.session and c.head in _BY_MEANS,
        ),
    ] = 0.01
    backbone_lr: Annotated[NonNegativeFloat, _NO_STEPS, _FIXED_BACKBONE] = 0.001
    momentum: Training[Annotated[float, Field(ge=0, lt=1)]] = 0.9
    weight_decay: Training[NonNegativeFloat] = 5e-4
    warmup: Training[Share] = 0.05
    clip: Training[PositiveFloat | None] = None
    augment: AugmentSettings = AugmentSettings()
    losses: Training[dict[str, float]] = {}
    stop_loss: Training[PositiveFloat | None] = None


class BaseSchedule(Schedule):
    steps: Annotated[int, Field(ge=0, le=limits.STEPS)] | Literal["auto"] = 0
    minutes: Annotated[
        Annotated[float, Field(gt=0, le=limits.STEPS)] | None,
        Idle("neither base.steps nor backbone.name is auto", lambda c, g: "auto" not in (g.steps, c.backbone.name)),
    ] = None
    blocks: Training[NonNegativeInt] = 1
    seed: Annotated[int, Field(ge=0)] | None = None
    remember: PositiveInt | None = None
    start_images: Annotated[
        Training[PositiveInt],
        Idle(
            "without etf.shrinkage, the projector starts at random",
            lambda c, g: c.head == "etf" and not c.etf.shrinkage,
        ),
    ] = 16
    max_epochs: Training[PositiveFloat | None] = None
    hold_out: Training[Annotated[float, Field(ge=0, le=0.5)]] = 0.0
    method: Annotated[str, _NO_STEPS, _FIXED_BACKBONE] = "full"
    rank: Annotated[
        PositiveInt,
        _NO_STEPS,
        _FIXED_BACKBONE,
        Idle("base.method=full has no adapters", lambda c, g: g.method == "full"),
    ] = 16
    drop_patches: Annotated[
        float,
        Field(ge=0, lt=1),
        _NO_STEPS,
        _FIXED_BACKBONE,
        Idle("the etf head reads every patch", lambda c, g: c.head == "etf"),
    ] = 0.0
    max_patches: Annotated[PositiveInt | None, _NO_STEPS, _NO_DROPPING] = None
    drop_until: Annotated[Share, _NO_STEPS, _NO_DROPPING] = 0.85
    max_batch: Training[PositiveInt | None] = None


class SessionSchedule(Schedule):
    steps: Annotated[int, Field(ge=0, le=limits.STEPS)] = 0
    means: Training[Rows] = 0
    base_weight: Annotated[Repeats, _NO_MEANS] = 1
    novel_weight: Annotated[Repeats, _NO_MEANS] = 1
    replay: Training[Rows | None] = None
    nearest: Annotated[Training[Share], _ETF, Idle("session.replay is not set", lambda c, g: not g.replay)] = 0.0
    distill: Annotated[NonNegativeFloat, _NO_STEPS, _FIXED_BACKBONE] = 0.0
    whiten: Annotated[NonNegativeFloat, _ETF] = 0.0
    margin: Annotated[Literal["auto"] | None, _ETF] = None
    full_memory: Annotated[PositiveInt, _NO_STEPS, _FIXED_BACKBONE] = 1
    exemplars: PositiveInt = 1
    exemplars_mb: Annotated[
        NonNegativeInt, Idle("session.exemplars is 1", lambda c, g: g.exemplars == c.data.exemplars == 1)
    ] = 64


class AdaptSettings(Settings):
    method: str = "ckpd"
    rank: Adapting[PositiveInt] = 128
    top_k: Annotated[PositiveInt | None, _NO_ADAPTERS, _NAMED] = 6
    select: Adapting[str | list[str]] = "asr"
    layers: Adapting[list[str] | None] = None
    adaptive_rank: Adapting[bool] = False
    dropout: Adapting[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    scaling: Adapting[Literal["paper", "max"]] = "paper"
    damping: Adapting[NonNegativeFloat] = 0.01
    blocks: Annotated[
        PositiveInt | None, _NO_ADAPTERS, _NAMED, Idle("adapt.layers names the candidates", lambda c, g: g.layers)
    ] = None
    fixed_a: Adapting[bool | None] = None


class RuntimeSettings(Settings):
    device: str = "auto"
    precision: Precision = "auto"
    eval_precision: Precision = "fp32"
    micro_batch: Annotated[int, Field(ge=2)] = 64
    cache_mb: NonNegativeInt = 2048
    compile: bool = False
    cuda_graph: Annotated[bool, Idle("a compiled step is not recorded as a graph", lambda c, g: g.compile)] = True
    checkpoint_seconds: NonNegativeFloat = 60


@dataclass(frozen=True)
class Origin:
    """Where a config's values came from. Two configs of equal values are equal, whatever their origins."""

    preset: str | None = field(default=None, compare=False)
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The dotted keys that the user chose."""

    def giving(self, keys: Iterable[str]) -> "Origin":
        return Origin(self.preset, self.given.union(keys))


class Config(Settings):
    name: str = "custom"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    head: str = "etf"
    data: DataSettings = DataSettings()
    backbone: BackboneSettings = BackboneSettings()
    etf: Annotated[EtfSettings, _only_for("etf")] = EtfSettings()
    prototype: Annotated[PrototypeSettings, _only_for(*_BY_MEANS)] = PrototypeSettings()
    rival: RivalSettings = RivalSettings()
    base: BaseSchedule = BaseSchedule()
    session: SessionSchedule = SessionSchedule()
    adapt: AdaptSettings = AdaptSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    _origin: Origin = PrivateAttr(Origin())

    @property
    def base_seed(self) -> int:
        return self.seed if self.base.seed is None else self.base.seed

    @property
    def origin(self) -> Origin:
        return self._origin

    def coming_from(self, origin: Origin) -> Self:
        config = self.model_copy()
        config._origin = origin
        return config


FIXED_BY_BASE = ("head", "backbone", "etf", "prototype", "rival", "base")
"""The settings that a base session uses up: they cannot change afterwards."""
