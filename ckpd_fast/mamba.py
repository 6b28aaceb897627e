"""Run the Mamba models of transformers on our ops. Only the given model changes, never the library."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from ckpd_fast import ops


def patch_mamba(model: nn.Module) -> None:
    """Make each `MambaMixer` in the model use our ops, in place. Its weights, names and cache stay the library's.

    Example:
        ```python
        from transformers import MambaConfig, MambaModel

        model = MambaModel(MambaConfig(vocab_size=100, hidden_size=32, num_hidden_layers=2))
        ckpd.patch_mamba(model)
        hidden = model(torch.randint(100, (1, 20))).last_hidden_state
        ```
    """
    mixers = _mixers(model)
    if not mixers:
        raise ValueError(
            "model: it has no MambaMixer of transformers; Mamba-2, FalconMamba and Jamba have other mixers"
        )
    for name, mixer in mixers.items():
        if "forward" in vars(mixer) and not _is_patched(mixer):
            raise ValueError(f"model: something else, such as offloading, has replaced the forward of {name!r}")
        if reason := obstacle(mixer):
            raise ValueError(f"model: {name!r} {reason.removeprefix('it ')}")
    for mixer in mixers.values():
        mixer.forward = partial(forward, mixer)


def unpatch_mamba(model: nn.Module) -> None:
    """Undo `patch_mamba`.

    Example:
        ```python
        from transformers import MambaConfig, MambaModel

        model = MambaModel(MambaConfig(vocab_size=100, hidden_size=32, num_hidden_layers=2))
        ckpd.patch_mamba(model)
        ckpd.unpatch_mamba(model)  # the library's own code runs again
        ```
    """
    for mixer in filter(_is_patched, _mixers(model).values()):
        del mixer.forward


def _mixers(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a Module, got {type(model).__name__}")
    return {name: module for name, module in model.named_modules() if is_mixer(module)}


def is_mixer(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == (
        "transformers.models.mamba.modeling_mamba",
        "MambaMixer",
    )


def obstacle(mixer: Any) -> str | None:
    fits = mixer.activation in ("silu", "swish") and 2 <= mixer.conv_kernel_size <= 4
    return None if fits else "it needs hidden_act='silu' and a conv_kernel of 2 to 4"


def _is_patched(mixer: nn.Module) -> bool:
    return getattr(mixer.forward, "func", None) is forward


def forward(mixer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    cache, layer = args[0] if args else kwargs.get("cache", kwargs.get("cache_params")), mixer.layer_idx
    # The library itself serves the caches of its earlier versions, and those that keep each token's state.
    if len(args) > 1 or not (
        cache is None or (hasattr(cache, "is_recording_past") and not cache.is_recording_past(layer))
    ):
        return type(mixer).forward(mixer, hidden_states, *args, **kwargs)
    mask, length = kwargs.get("attention_mask"), hidden_states.shape[1]

    def masked(tokens: Tensor) -> Tensor:
        return tokens if mask is None else tokens * mask[:, -length:, None].to(tokens.dtype)

    # Earlier versions of the library mask after this projection. With a bias, that gives other outputs.
    early = hasattr(mixer, "slow_forward")
    x, z = mixer.in_proj(hidden_states if early else masked(hidden_states)).mT.chunk(2, dim=1)
    x = masked(x.mT).mT if early else x
    taps, bias = mixer.conv1d.weight[:, 0], mixer.conv1d.bias
    state = None if cache is None else cache.get_recurrent_state(layer, state_idx=0)
    decoding = state is not None and length == 1
    if cache is not None and decoding:
        x = ops.causal_conv1d_update(x, cache.get_conv_state(layer, state_idx=0), taps, bias, "silu")
        cache.increase_count(layer, 0)
    else:
        x = x if cache is None else cache.update_conv_state(x, layer, state_idx=0, conv_kernel_size=taps.shape[1])
        x = ops.causal_conv1d(x, taps, bias, activation="silu")[..., -length:]
    x = masked(x.mT)
    delta, B, C = mixer.x_proj(x).split([mixer.time_step_rank, mixer.ssm_state_size, mixer.ssm_state_size], dim=-1)
    delta, A, dt_bias = linear(delta, mixer.dt_proj.weight), -mixer.A_log.float().exp(), mixer.dt_proj.bias
    if state is not None and decoding:
        x, delta, B, C = x[:, 0], delta[:, 0], B[:, 0], C[:, 0]
        y = ops.selective_state_update(state, x, delta, A, B, C, mixer.D, z[..., 0], dt_bias, True)[:, None]
    else:
        # A copy, since the cache overwrites the state that a backward pass would need.
        first = None if state is None else state.clone()
        y, last = ops.selective_scan(
            x.mT, delta.mT, A, B.mT, C.mT, mixer.D, z, dt_bias, True, True, initial_state=first
        )
        y = y.mT
        if cache is not None:
            cache.update_recurrent_state(last.contiguous(), layer)
    return mixer.out_proj(y.to(hidden_states.dtype))


# Pickles of patched models name it so.
_forward = forward
