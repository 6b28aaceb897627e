"""The one layout in which every backend of the 1-D and 2-D scans takes its inputs."""

from typing import NamedTuple

from torch import Tensor

GRID_ORDERS = 4


class ScanInputs(NamedTuple):
    """Views of the caller's tensors. A grid's groups are its four orders, which share u: its group axis is 1."""

    u: Tensor  # (batch, length, groups, channels)
    delta: Tensor  # (batch, length, groups, channels)
    A: Tensor  # (groups, channels, states)
    B: Tensor  # (batch, length, groups, 1, states), or fixed: (1, 1, groups, channels, states)
    C: Tensor  # as B
    D: Tensor  # (groups, channels)
    bias: Tensor  # (groups, channels)
    z: Tensor | None  # as u; never on a grid
    softplus: bool
    height: int  # of the grid; 0 for a sequence
    first: Tensor | None = None  # (batch, groups, channels, states): the state before the first step

    def tensors(self) -> list[Tensor]:
        """The tensors that are present, in the order in which a backward pass returns their gradients."""
        return [field for field in self if isinstance(field, Tensor)]

    def state_shape(self) -> tuple[int, ...]:
        return (self.u.shape[0], *self.A.shape)
