"""What a device is called, and where we keep what was found out about it."""

import os
import platform
import re
from functools import cache
from pathlib import Path

import torch


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ckpd_fast"


@cache
def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return re.sub(r"\((R|TM)\)| Processor", "", names[0]) if names else platform.machine()


def kind_of(device: torch.device) -> str:
    """Devices of one kind share their tuned table and their checks."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    # A virtual machine gives many generations of processor one name.
    found = {"bf16": torch.cpu._is_avx512_bf16_supported(), "AMX": torch.cpu._is_amx_tile_supported()}
    return ", ".join([processor(), torch.backends.cpu.get_cpu_capability(), *filter(found.get, found)])


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
