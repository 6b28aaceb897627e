"""Apply a model's frozen linear weights in int8. The weights themselves stay as they are."""

import warnings

import torch
from torch import Tensor, nn

from ckpd_fast import ops
from ckpd_fast.adapt.calibration.statistics import Statistics
from ckpd_fast.adapt.layers.arguments import check_type, listing
from ckpd_fast.adapt.layers.find import Layer, find_layers
from ckpd_fast.adapt.layers.subclass import INT8, has_plain_forward, reclass
from ckpd_fast.ops.adapter import Start
from ckpd_fast.ops.int8 import release


class Int8(nn.Module):
    """The child through which a quantized layer computes. It holds the mean and spread of the layer's input."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        with torch.inference_mode(False):
            self.register_buffer("mean", mean.detach().clone(), persistent=False)
            self.register_buffer("std", std.detach().clone(), persistent=False)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        b: Tensor | None = None,
        a: Tensor | None = None,
        start: Start = None,
    ) -> Tensor:
        return ops.int8_linear(x, weight, bias, b, a, mean=self.mean, std=self.std, start=start)


def quantize(model: nn.Module, stats: Statistics) -> None:
    """Apply the weights of the calibrated linear layers in int8, in place, before or after `inject`.

    The exact weights stay in the model, so `merge`, `state_dict` and `save_adapter` give what they would otherwise.
    Adapters and biases compute exactly and go on training. A weight is applied exactly in any call in which it needs a
    gradient, and on a device without an int8 kernel, such as a GPU; `ops.last_choices()` says which ran. A warning
    names the calibrated layers that cannot be quantized.

    Args:
        model: Any module.
        stats: From `calibrate` on this model. They give the scale of each input channel.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Linear(256, 256).requires_grad_(False), torch.randn(64, 256)
        >>> exact = model(x)
        >>> ckpd.quantize(model, ckpd.calibrate(model, [x]))
        >>> bool((model(x) - exact).norm() < 0.02 * exact.norm())
        True
    """
    check_type("stats", stats, Statistics)
    layers, able = find_layers(model, convolutions=True), int8_layers(model)
    if missing := [name for name in stats.layers if name not in layers]:
        raise ValueError(f"stats: the model has no layer {listing(missing)}; its layers are {listing(layers)}")
    if not (chosen := [name for name in stats.layers if name in able]):
        raise ValueError(f"model: none of the calibrated layers is a plain linear one: {listing(stats.layers)}")
    if any(name not in stats.mean for name in chosen):
        raise ValueError("stats: they come from a release that kept no mean or variance; calibrate again")
    for name in chosen:
        if (found := len(stats.mean[name])) != (inputs := layers[name].weight.shape[1]):
            raise ValueError(f"stats: they have {found} input channels for layer {name!r}, which has {inputs}")
    if passed := [name for name in stats.layers if name not in able]:
        warnings.warn(
            f"quantize: {listing(passed)} stay in floating point, since only a plain linear layer that is called as a "
            "module can run in int8",
            RuntimeWarning,
            stacklevel=2,
        )
    for name in chosen:
        device = layers[name].parameter.device
        set_int8(able[name], Int8(stats.mean[name].to(device), stats.variance[name].sqrt().to(device)))


def dequantize(model: nn.Module) -> None:
    """Compute with the exact weights again, and free the packed ones. Adapters stay in place.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Linear(256, 256).requires_grad_(False), torch.randn(64, 256)
        >>> exact = model(x)
        >>> ckpd.quantize(model, ckpd.calibrate(model, [x]))
        >>> ckpd.dequantize(model)
        >>> torch.equal(model(x), exact)
        True
    """
    for layer in find_layers(model).values():
        if INT8 in layer.owner._modules:
            delattr(layer.owner, INT8)
            reclass(layer.owner)
            release(layer.parameter)


def int8_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that can run in int8, by name."""
    # nn.MultiheadAttention applies its output projection's weight itself.
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    layers = find_layers(model).items()
    return {name: layer.owner for name, layer in layers if _is_plain(layer) and layer.owner not in bypassed}


def set_int8(module: nn.Module, child: Int8) -> None:
    module.add_module(INT8, child.train(module.training))
    reclass(module)


def _is_plain(layer: Layer) -> bool:
    weight = layer.owner._parameters.get("weight")
    stored = type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta
    # Accelerate's hooks set a forward on the module itself, which hides that of its class.
    return stored and has_plain_forward(layer.owner) and "forward" not in vars(layer.owner)
