"""Watch the layers of bitsandbytes. Their kernels hide the product from `Observer`, so a hook takes their input."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from ckpd_fast.adapt.calibration.sums import Sums
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.ops.gemm import linear


@contextmanager
def watching_packed(layers: Mapping[str, Layer], sums: Sums) -> Iterator[None]:
    """Inside the block, the input of each packed layer among `layers` is added to `sums`."""

    def record(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else kwargs["x"]
        if x.numel() == 0:
            return
        if sums.takes_cross(weight := layers[name].weight):
            sums.add_product(name, x, linear(x, weight.to(x.dtype)), False)
        else:
            sums.add_input(name, x, x.dtype, False)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            if layer.packed:
                hooks.enter_context(layer.owner.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        yield
