"""An adapter: the split W = W' + BA of one weight. `_subclass` makes a module compute with it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckpd_fast import ops
from ckpd_fast.adapt._layers import Layer
from ckpd_fast.adapt._plan import Plan
from ckpd_fast.adapt.decomposition.site import factor_dtype
from ckpd_fast.ops.adapter import many_tokens
from ckpd_fast.ops.gemm import multiplies_natively
from ckpd_fast.ops.tracing import needs_plain_pytorch

WRAP_LAST = (
    "DistributedDataParallel synchronises only the parameters that it was given, so inject first and wrap afterwards"
)


class Adapter(nn.Module):
    """W = W' + BA: the buffer `frozen` (d_out, d_in), and the parameters `b` (d_out, r) and `a` (r, d_in).

    All three are at least float32, so that a half-precision W loses nothing by the split.
    """

    frozen: Tensor
    start: tuple[Tensor, Tensor] | None = None
    """The B and A with which the layer was as before all training."""
    enabled = True
    thaw: tuple[nn.Parameter, ...] = ()
    """Other parameters of the model, which `inject(freeze=True)` stopped from training."""
    extras: Any = None
    """The model's `Extras`. Like `thaw`, they are kept by the first adapter that was injected."""
    _checked_in = 0
    _halved: tuple[Tensor, int, torch.dtype, Tensor] | None = None

    def __init__(self, layer: Layer, plan: Plan, dropout: float, untrained: bool) -> None:
        """`untrained` says that the plan is from `merge`, and that the layer lacks its training."""
        super().__init__()
        weight = layer.weight
        b, a = (factor.detach().to(weight.device, factor_dtype(weight)) for factor in plan.factors[layer.name])
        self.b = nn.Parameter(b.clone(memory_format=torch.contiguous_format))
        self.a = nn.Parameter(a.clone(memory_format=torch.contiguous_format))
        self.start = plan.start.get(layer.name, (b, a))[:2]
        self._split(weight, *(self.start if untrained else (b, a)))
        self.dropout = dropout
        self.layout = layer.layout
        self.plan = plan
        self.was_trainable = (layer.parameter.requires_grad, layer.bias is not None and layer.bias.requires_grad)
        self.train(layer.owner.training)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_halved": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy that is made inside `disabled` is an ordinary one.
        super().__setstate__(state | {"enabled": True})
        # Pickles from released versions have it as a saved buffer.
        self._non_persistent_buffers_set.add("frozen")

    def extra_repr(self) -> str:
        return f"rank={len(self.a)}, dropout={self.dropout}"

    def forward(self, x: Tensor, bias: Tensor | None, int8: nn.Module | None = None) -> Tensor:
        """x (W' + BA)ᵀ + bias, for x (..., d_in). Dropout acts on the input of A alone.

        `int8` is the child through which a quantised layer applies W'.
        """
        self._check_synchronised()
        if self.training and self.dropout:
            low_rank = F.linear(F.linear(F.dropout(x, self.dropout), self.a.to(x.dtype)), self.b.to(x.dtype))
            fixed = F.linear(x, self.frozen.to(x.dtype), bias) if int8 is None else int8(x, self.frozen, bias)
            return fixed + low_rank
        if int8 is not None:
            return int8(x, self.frozen, bias, self.b, self.a)
        return ops.adapter_linear(x, self._frozen_for(x), self.b, self.a, bias)

    def _frozen_for(self, x: Tensor) -> Tensor:
        """With few tokens in half precision, casting W' is most of a CPU's work, so the cast is kept between calls."""
        frozen = self.frozen
        if not x.is_cpu or torch.compiler.is_compiling() or needs_plain_pytorch("auto") or frozen.is_inference():
            return frozen
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        halved = (
            frozen.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16) and multiplies_natively(dtype)
        )
        if not halved or frozen.requires_grad or many_tokens(x.numel() // x.shape[-1], *frozen.shape):
            return frozen
        kept = self._halved
        if not kept or kept[0] is not frozen or kept[1:3] != (frozen._version, dtype):
            with torch.inference_mode(False):
                kept = self._halved = frozen, frozen._version, dtype, frozen.to(dtype)
        return kept[3]

    def weight(self, dtype: torch.dtype) -> Tensor:
        """W' + BA in the module's own layout, for code that applies the weight itself.

        The input is out of reach here, so dropout removes the same input channels from every row of the call.
        """
        self._check_synchronised()
        a: Tensor = self.a
        if self.training and self.dropout:
            a = a * F.dropout(a.new_ones(a.shape[1]), self.dropout)
        with torch.autocast(a.device.type, enabled=False):
            weight = torch.addmm(self.frozen, self.b, a).to(dtype)
        return self.layout.to_stored(weight)

    def embed(self, ids: Tensor, padding: int | None) -> Tensor:
        """The columns `ids` (...) of W' + BA, as (..., d_out), where the layer is an embedding table."""
        self._check_synchronised()
        with torch.autocast(ids.device.type, enabled=False):
            return F.embedding(ids, self.frozen.T) + F.linear(F.embedding(ids, self.a.T, padding), self.b)

    def remainder(self, original: Tensor) -> Tensor:
        """W', given the layer's own W."""
        return self.frozen

    def merged(self, original: Tensor, b: Tensor | None = None, a: Tensor | None = None) -> Tensor:
        """W' + BA in the factors' dtype: W, plus a change that is exactly zero if B and A have not moved."""
        return original + (self.remainder(original) - self._without(original, b, a))

    def first_factors(self) -> tuple[Tensor, Tensor]:
        """B and A before training."""
        assert self.start
        return self.start[0].to(self.b), self.start[1].to(self.a)

    def first_weight(self, original: Tensor) -> Tensor:
        """W before training. It is the layer's own, unless a trained plan was injected into its merged model."""
        return self.merged(original, *self.first_factors())

    def rebase(self, weight: Tensor) -> None:
        """Make W' + BA equal to `weight`, which is in the module's own layout."""
        self.frozen = self._without(self._matrix(weight))
        self.start = self.b.detach().clone(), self.a.detach().clone()

    def resume(self, original: Tensor, trained: Tensor, b: Tensor, a: Tensor, frozen: Tensor | None) -> bool:
        """Set W' and the start for a checkpoint that holds `trained` = W' + BA, B, A and perhaps W' itself.

        Returns whether that training began from `original`, the layer's own weight. Both are in the module's layout.
        """
        original, trained = self._matrix(original), self._matrix(trained)
        coarser = max(original.dtype, trained.dtype, self.b.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        rounding = torch.finfo(coarser).eps
        halved = coarser.itemsize < 4
        if frozen is not None:
            self.frozen.copy_(frozen.detach())
            began_here = self.fit_start(original, 1e-5)
        else:
            # With the plan that was trained, the present W' is right, and has lost nothing to rounding.
            gap = self.merged(original, b, a).to(coarser).double() - trained.to(coarser)
            if gap.norm() <= (rounding / 16 if halved else rounding * 8) * trained.double().norm():
                return True
            self.frozen.copy_(self._without(trained, b, a))
            began_here = self.fit_start(original, max(1e-5, rounding / 3))
            if began_here and halved:
                self.frozen.copy_(self._without(original, *self.first_factors()))
        if not began_here:
            self.fit_start(trained, torch.inf)
        return began_here

    def fit_start(self, weight: Tensor, tolerance: float) -> bool:
        """Set `start` to factors of `weight` − W'. Returns False, and sets nothing, if the rank is too low for that."""
        exact = weight.double()
        part, allowed = exact - self.frozen, tolerance * exact.norm()
        first_b, first_a = self.first_factors()
        if (part - first_b.double() @ first_a.double()).norm() <= min(allowed, 1e-6 * exact.norm()):
            return True
        sketch = torch.randn(part.shape[1], len(self.a) + 8, generator=torch.Generator().manual_seed(0)).to(part)
        # One power iteration keeps the rounding of a half-precision checkpoint out of the basis.
        sketch = torch.linalg.qr(part.T @ (part @ sketch)).Q
        b = torch.linalg.svd(part @ sketch, full_matrices=False).U[:, : len(self.a)]
        if fits := bool((part - b @ (b.T @ part)).norm() <= allowed):
            self.start = b.to(self.b.dtype), (b.T @ part).to(self.b.dtype)
        return fits

    def _split(self, weight: Tensor, b: Tensor, a: Tensor) -> None:
        # A `state_dict` has W' + BA under the weight's own key, from which `resume` gets W' back.
        self.register_buffer("frozen", self._without(weight, b, a), persistent=False)

    def _matrix(self, stored: Tensor) -> Tensor:
        return self.layout.to_matrix(stored).detach().to(self.b.device)

    def _without(self, weight: Tensor, b: Tensor | None = None, a: Tensor | None = None) -> Tensor:
        """`weight` − BA, by default with the present factors."""
        b, a = (self.b, self.a) if b is None or a is None else (b, a)
        # Float64 is not subject to autocast or TF32, so injection and merge round the same way.
        exact = weight.double()
        return (exact - b.detach().to(exact) @ a.detach().to(exact)).to(self.b.dtype).contiguous()

    def _check_synchronised(self) -> None:
        """`inject` cannot see a wrapper around the module that it is given. A forward pass can."""
        if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and self.b.requires_grad):
            return
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper is None or self._checked_in == id(wrapper):
            return
        known = any(p is self.b for p in wrapper._module_parameters)
        if not known and any(
            p is self.b for name, p in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore
        ):
            raise RuntimeError(f"the adapters were added after the model was wrapped: {WRAP_LAST}")
        self._checked_in = id(wrapper)


def _blank(base: type, attributes: tuple[str, ...]) -> nn.Module:
    """Pickles of adapted models from released versions call this by name."""
    from ckpd_fast.adapt._subclass import blank

    return blank(base, attributes)
