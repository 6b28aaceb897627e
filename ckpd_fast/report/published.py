"""The figures of the CKPD-FSCIL paper (arXiv 2501.05017), in percent."""

from dataclasses import dataclass

from ckpd_fast.report.groups import Run


@dataclass(frozen=True)
class Published:
    label: str
    average: float
    sessions: tuple[float | None, ...]


_WEIGHTS = {
    "open_clip:ViT-B-16-quickgelu/openai": "CLIP",
    "open_clip:ViT-B-16/openai": "CLIP",
    "timm:vit_base_patch16_224.augreg_in21k_ft_in1k": "ImageNet-21K",
    "hf:google/vit-base-patch16-224": "ImageNet-21K",
}
_CLASSES = {"cifar100": range(60, 101, 5), "miniimagenet": range(60, 101, 5), "cub200": range(100, 201, 10)}
_FIGURES: dict[tuple[str, str], tuple[str, float, tuple[float | None, ...]]] = {
    ("miniimagenet", "CLIP"): ("", 90.66, (96.18, 95.25, 92.81, 91.73, 91.07, 89.41, 87.02, 86.18, 86.23)),
    ("miniimagenet", "ImageNet-21K"): ("", 95.36, (97.77, 96.62, 95.21, 95.39, 95.75, 94.87, 94.18, 94.19, 94.27)),
    ("cub200", "CLIP"): ("", 79.00, (87.05, 82.60, 82.27, 79.48, 76.81, 77.14, 77.46, 77.76, 76.51, 76.39, 75.56)),
    ("cub200", "ImageNet-21K"): (
        "",
        84.95,
        (88.20, 86.00, 85.74, 84.58, 84.19, 83.47, 84.31, 84.67, 84.29, 84.56, 84.48),
    ),
    ("cifar100", "ImageNet-21K"): (", inside PriViLege", 88.62, (*[None] * 8, 86.22)),
}
# The paper does not say which weights Table 6 used. Its CUB-200 figure is nearest to that with CLIP.
_TABLE_6 = {
    "cifar100": {"freeze": 74.76, "full": 73.14, "svd": 75.42, "asvd": 74.11, "lora": 75.21, "ckpd": 76.01},
    "cub200": {"freeze": 77.77, "full": 73.19, "svd": 78.44, "asvd": 77.63, "lora": 78.35, "ckpd": 79.21},
}


def headline(run: Run) -> Published | None:
    """The paper's main result on this run's data set and weights, whatever else differs."""
    data, weights = run["config"]["data"]["name"], _WEIGHTS.get(run["config"]["backbone"]["name"], "")
    if (data, weights) not in _FIGURES:
        return None
    remark, average, sessions = _FIGURES[data, weights]
    return Published(f"paper: {data}, {weights}{remark}", average, sessions)


def matching(run: Run) -> list[Published]:
    """What the paper reports for this run's data set, sessions, test images and backbone."""
    config = run["config"]
    data, weights, method = config["data"]["name"], _WEIGHTS.get(config["backbone"]["name"]), config["adapt"]["method"]
    if not (
        weights
        and config["backbone"]["pretrained"]
        and config["backbone"]["image_size"] in (None, 224)
        and config["data"]["eval"] == "test"
        and not any(config["data"][key] for key in ("base_images", "eval_images"))
        and [session["classes"] for session in run["sessions"]] == list(_CLASSES.get(data, ()))
    ):
        return []
    found = [main] if (main := headline(run)) else []
    if weights == "CLIP" and method in _TABLE_6.get(data, {}):
        blank = (None,) * len(run["sessions"])
        found.append(Published(f"paper: {data}, Table 6, {method}", _TABLE_6[data][method], blank))
    return found
