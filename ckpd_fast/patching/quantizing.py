"""The int8 part of `patch` alone, on the layers and with the scales that `calibrate` found."""

import warnings

from torch import nn

from ckpd_fast import adapt
from ckpd_fast.adapt import check_type, listing
from ckpd_fast.patching import linear


def quantize(model: nn.Module, stats: adapt.Statistics) -> None:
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
    check_type("stats", stats, adapt.Statistics)
    layers = adapt.find_layers(model, convolutions=True)
    # nn.MultiheadAttention applies its output projection's weight itself.
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    called = {
        name: layer for name, layer in layers.items() if layer.attribute == "weight" and layer.owner not in bypassed
    }
    able = {name for name, layer in called.items() if not linear.obstacle(layer)}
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
        linear.attach(layers[name], linear.Int8(stats.mean[name], stats.variance[name].sqrt()))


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
    for layer in adapt.find_layers(model).values():
        linear.detach(layer)
