"""Every setting and its range. `docs/settings.md` says what each one does."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ckpd_fast._settings import Settings, Share
from ckpd_fast.data.augment import AugmentSettings
from ckpd_fast.data.benchmark import DataSettings
from ckpd_fast.models.heads import EtfSettings, PrototypeSettings

Precision = Literal["auto", "fp32", "bf16"]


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


class BaseSchedule(Schedule):
    blocks: NonNegativeInt = 1
    seed: NonNegativeInt | None = None


class SessionSchedule(Schedule):
    means: NonNegativeInt = 0
    base_weight: PositiveInt = 1
    novel_weight: PositiveInt = 1


class AdaptSettings(Settings):
    method: Literal["ckpd", "kpd", "freeze", "full", "svd", "asvd", "lora"] = "ckpd"
    rank: PositiveInt = 128
    top_k: PositiveInt | None = 6
    select: Literal["asr", "energy", "uniform"] | list[str] = "asr"
    layers: list[str] | None = None
    adaptive_rank: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    scaling: Literal["paper", "max"] = "paper"
    damping: NonNegativeFloat = 0.01


class RuntimeSettings(Settings):
    device: str = "auto"
    precision: Precision = "auto"
    eval_precision: Precision = "fp32"
    micro_batch: Annotated[int, Field(ge=2)] = 64
    cache_mb: NonNegativeInt = 2048
    compile: bool = False
    checkpoint_seconds: NonNegativeFloat = 60


class Config(Settings):
    name: str = "custom"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    head: Literal["etf", "prototype"] = "etf"
    data: DataSettings = DataSettings()
    backbone: BackboneSettings = BackboneSettings()
    etf: EtfSettings = EtfSettings()
    prototype: PrototypeSettings = PrototypeSettings()
    base: BaseSchedule = BaseSchedule()
    session: SessionSchedule = SessionSchedule()
    adapt: AdaptSettings = AdaptSettings()
    runtime: RuntimeSettings = RuntimeSettings()

    @model_validator(mode="after")
    def _means_need_a_projector(self) -> Self:
        if self.head == "prototype" and self.session.means:
            raise ValueError("session.means must be 0 with the prototype head, which has nothing to train on them")
        return self

    @property
    def base_seed(self) -> int:
        return self.seed if self.base.seed is None else self.base.seed


FIXED_BY_BASE = ("head", "backbone", "etf", "prototype", "base")
"""The settings that a base session uses up: they cannot change afterwards."""
