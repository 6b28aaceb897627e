"""Tensors that FSDP2 has divided among the ranks. Reading one is a collective, which every rank must join in turn."""

from typing import Any

from torch import Tensor, nn


def is_shard(tensor: object) -> bool:
    # By name, since importing `DTensor` takes a second.
    return type(tensor).__name__ == "DTensor"


def is_sharded(model: nn.Module) -> bool:
    """Whether `fully_shard` was applied to the module, to a part of it or to a module around it."""
    return any(vars(module).get("_is_fsdp_managed_module") for module in model.modules())


def whole(tensor: Any) -> Tensor:
    """The tensor, detached, with the other ranks' parts if it has any."""
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor() if is_shard(tensor) else tensor.detach()


def reshard(model: nn.Module) -> None:
    """A forward pass leaves some modules holding gathered copies, perhaps rounded, in place of their parameters."""
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            module.reshard()  # type: ignore[operator]


def refuse_sharded(model: nn.Module, remedy: str) -> None:
    if is_sharded(model):
        raise ValueError(f"model: it is sharded by FSDP; {remedy}")
