"""The versions and hardware that a result was measured on."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from ckpd_fast.ops.machine import processor
from ckpd_fast.runtime import world_size

_PACKAGES = ("ckpd_fast", "torch", "triton", "torchvision", "transformers", "timm", "open_clip_torch", "peft")


def describe(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            versions[package] = None
    hardware = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor(),
        "cpu": processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "processes": world_size(),
    }
    return {"versions": versions, "hardware": hardware}


def machine_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
