"""`patch` in the order that it runs: find, measure, install, check, and take back what does harm."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast import adapt, mamba
from ckpd_fast.ops import int8
from ckpd_fast.patching import blocks, forwards, linear, logits, lora, routing
from ckpd_fast.patching.report import PatchReport
from ckpd_fast.patching.trial import Recorder, Trial, distance

_NARROWEST, _FEWEST_ROWS = 16, 5
_HARMFUL = "int8 would move the outputs too far"


def patch(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    forward: Callable[[nn.Module, Any], object] | None = None,
    tolerance: float | None = 0.1,
    scales: Mapping[str, tuple[Tensor, Tensor]] | None = None,
    when: Callable[[], bool] | None = None,
) -> PatchReport:
    """Run a model on our kernels wherever they are faster, in place. Call it after adding adapters.

    On a CPU, frozen linear weights are applied in int8, with PEFT's LoRA layers fused into them, and attention,
    activations, RMS norms, dropout and a language model's cross-entropy take our kernels. On a GPU, LoRA layers and
    Mamba's scan do. No class, `state_dict` key or stored weight changes. A second call starts afresh.

    Args:
        model: Any module.
        batches: Inputs like those to come: tensors, keyword dicts, or `(input, label)` pairs. The first four give each
            layer's scales, and the outputs to compare. The model runs them in eval mode, without gradients.
        forward: `forward(model, batch)` runs a batch of any other form, and returns the outputs.
        tolerance: How far the outputs may move, as a share of their spread. A language model's loss may rise by its
            square. Layers stay exact, the least accurate first, until that holds. 0 keeps all of them exact. None
            checks nothing, and rounds every linear layer wherever the op can.
        scales: In place of `batches`, the mean and the standard deviation of each layer's input, by the layer's name.
        when: Asked at each call. While it returns False, the stock code runs.

    Returns:
        What was changed, and what was left and why.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 4))
        >>> report = ckpd.patch(model, [torch.randn(100, 64)])
        >>> report.changed, report.left
        ({'1': 'GELU', '0': 'int8'}, {'2': 'it is too narrow to gain from int8'})
    """
    model = _unwrapped(model)
    if (batches is None) == (scales is None):
        raise ValueError("batches: give a few inputs like those that the model will see, or else scales")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance: expected a share of 0 or more, or None, got {tolerance}")
    trial = None if batches is None else Trial(model, batches, forward)
    unpatch(model)
    exact = trial.run() if trial and tolerance is not None else None
    try:
        patcher = _Patcher(model, tolerance)
        if trial is None:
            patcher.install(_given(patcher.layers, scales or {}), when)
        else:
            patcher.install(patcher.measure(trial, compares=exact is not None), when)
        if trial and exact is not None and tolerance is not None:
            patcher.check(trial, exact, max(tolerance, _noise(model)))
    except BaseException:
        unpatch(model)
        raise
    return patcher.report


def unpatch(model: nn.Module) -> None:
    """Run the stock code again, and free the packed weights.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Linear(64, 64).requires_grad_(False), torch.randn(100, 64)
        >>> exact, report = model(x), ckpd.patch(model, [x])
        >>> ckpd.unpatch(model)
        >>> torch.equal(model(x), exact)
        True
    """
    for layer in adapt.find_layers(_unwrapped(model)).values():
        linear.detach(layer)
    mamba.unpatch_mamba(model)
    for module in model.modules():
        forwards.restore(module)
        for key, hook in list(module._forward_pre_hooks.items()):
            if getattr(hook, "func", None) is logits.expect_labels:
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of `torch.compile` and DDP, so that the batches compile nothing and wait for no rank."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a Module, got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _noise(model: nn.Module) -> float:
    """How far the outputs may move by another order of rounding alone."""
    halved = any(p.dtype in (torch.bfloat16, torch.float16) for p in model.parameters())
    return 0.1 if halved else 3e-3


def _given(layers: Mapping[str, adapt.Layer], scales: Mapping[str, tuple[Tensor, Tensor]]) -> dict[str, linear.Int8]:
    for name, (mean, std) in scales.items():
        if name in layers and not mean.shape == std.shape == layers[name].weight.shape[1:]:
            raise ValueError(f"scales: they do not have the {layers[name].weight.shape[1]} inputs of layer {name!r}")
    return {name: linear.Int8(*pair) for name, pair in scales.items() if name in layers}


class _Patcher:
    def __init__(self, model: nn.Module, tolerance: float | None) -> None:
        self._model, self.report = model, PatchReport()
        self._forwards: dict[str, Callable[..., Any]] = {}
        self._errors: dict[str, float] = {}
        self._words: int | None = None
        self.layers = self._find_layers(tolerance)
        self._find_modules()

    def _find_layers(self, tolerance: float | None) -> dict[str, adapt.Layer]:
        """Those that can run in int8."""
        factors, layers = lora.parts_of_adapters(self._model), {}
        # A model that is fresh from loading wants gradients everywhere, whether or not it will be trained.
        chosen = not all(p.requires_grad for p in self._model.parameters())
        for name, layer in adapt.find_layers(self._model).items():
            if layer.owner in factors:
                continue
            reason = linear.obstacle(layer) or ("the tolerance is 0" if tolerance == 0 else None)
            if reason := reason or (None if tolerance is None else _no_gain(layer, chosen)):
                self.report.left[name] = reason
            else:
                layers[name] = layer
        return layers

    def _find_modules(self) -> None:
        changed, left, owned = self.report.changed, self.report.left, defaultdict(list)
        for layer in self.layers.values():
            owned[layer.owner].append(layer)
        on_cpu = all(p.is_cpu for p in self._model.parameters())
        for name, module in self._model.named_modules():
            if mamba.is_mixer(module) or lora.is_lora(module):
                obstacle, what, fast = (
                    (lora.obstacle, "fused LoRA", lora.forward)
                    if lora.is_lora(module)
                    else (mamba.obstacle, "selective scan", mamba.forward)
                )
                if reason := obstacle(module) or (
                    forwards.is_taken(module) and "something else has replaced its forward"
                ):
                    left[name] = reason
                else:
                    changed[name], self._forwards[name] = what, fast
            elif not on_cpu or forwards.is_taken(module) or isinstance(module, torch.jit.ScriptModule):
                continue
            elif found := blocks.recognise(module):
                changed[name], self._forwards[name] = found
            elif (bare := list(routing.bare_layers(module, owned))) or (
                module not in owned and routing.may_call(module)
            ):
                self._forwards[name] = routing.Router(bare)

    def _replace_forwards(self, when: forwards.When) -> None:
        for name, fast in self._forwards.items():
            forwards.replace(self._model.get_submodule(name), fast, when)

    def measure(self, trial: Trial, compares: bool) -> dict[str, linear.Int8]:
        """Run the batches, to learn each layer's scales and which modules call attention."""
        # Layers that share a weight share its packed form, and so its scales.
        shared = {id(layer.parameter): Recorder(compares) for layer in self.layers.values()}
        recorders = {name: shared[id(layer.parameter)] for name, layer in self.layers.items()}
        routers = {name: fast for name, fast in self._forwards.items() if isinstance(fast, routing.Router)}
        for name, recorder in recorders.items():
            linear.attach(self.layers[name], recorder)
        for router in routers.values():
            router.log = {}
        self._replace_forwards(None)
        trial.run()
        unpatch(self._model)
        for name, router in routers.items():
            self._note(name, router)
        self.report.left |= {name: "the batches do not call it" for name, r in recorders.items() if not r.rows}
        seen = {name: recorder for name, recorder in recorders.items() if recorder.rows}
        if not compares:
            return {name: linear.Int8(recorder.mean, recorder.std) for name, recorder in seen.items()}
        self._errors = {name: recorder.error() for name, recorder in seen.items()}
        last = max(seen, key=lambda name: seen[name].last_call, default=None)
        found, reads_tokens = {}, any(isinstance(module, nn.Embedding) for module in self._model.modules())
        for name, recorder in seen.items():
            kind = logits.Head if name == last and _is_head(self._model, self.layers[name]) else linear.Int8
            found[name] = kind(recorder.mean, recorder.std)
            found[name].fewest_rows, found[name].exact_first = _FEWEST_ROWS, reads_tokens and kind is linear.Int8
            if kind is logits.Head and _scores_words(self._model, self.layers[name]):
                self._words = len(self.layers[name].weight)
        return found

    def _note(self, name: str, router: routing.Router) -> None:
        log, router.log = router.log or {}, None
        if taken := [kind for kind, refusal in log.items() if refusal is None]:
            self.report.changed[name] = " and ".join(taken)
        if refusal := log.get("attention"):
            self.report.left[name] = f"our attention does not fit: {refusal}"
        module = self._model.get_submodule(name)
        if not (log or router.layers or routing.has_fast_path(module)):
            del self._forwards[name]
            if routing.is_attention(module) and not any(routing.is_attention(m) for m in [*module.modules()][1:]):
                self.report.left[name] = "it does not call scaled_dot_product_attention"

    def install(self, found: Mapping[str, linear.Int8], when: forwards.When) -> None:
        self._replace_forwards(when)
        for name, rounder in found.items():
            rounder.when = when
            linear.attach(self.layers[name], rounder)
            self.report.changed[name] = "int8"
            if isinstance(rounder, logits.Head):
                if hasattr(self._model, "get_output_embeddings"):
                    self._model.register_forward_pre_hook(partial(logits.expect_labels, rounder), with_kwargs=True)
                elif routing.names_used(self._model) & {"cross_entropy", "CrossEntropyLoss"}:
                    rounder.defers = True
                else:
                    continue
                self.report.changed[name] = "int8, fused with the cross-entropy"

    def check(self, trial: Trial, exact: list[Tensor], tolerance: float) -> None:
        """Take back the least accurate layers, twice as many each time, until the outputs are near enough."""
        worst = sorted(self._errors, key=self._errors.__getitem__, reverse=True)
        done, count = 0, sum(error > tolerance for error in self._errors.values())
        while True:
            for name in worst[done:count]:
                linear.detach(self.layers[name])
                del self.report.changed[name]
                self.report.left[name] = _HARMFUL
            self.report.error = distance(trial.run(), exact, self._words)
            if self.report.error <= tolerance:
                self.report.error = self.report.error if exact else None
                return
            if count >= len(worst):
                break
            done, count = count, max(2 * count, count + 1 + len(worst) // 64)
        unpatch(self._model)
        reason = "the outputs differ even without int8; they may differ from run to run"
        self.report.left |= dict.fromkeys([*self.report.changed, *worst], reason)
        self.report.changed, self.report.error = {}, None


def _no_gain(layer: adapt.Layer, chosen: bool) -> str | None:
    """`chosen` says that the user has frozen some parameters, so that the others are meant to train."""
    weight = layer.parameter
    if not weight.is_cpu:
        return "int8 is for CPUs"
    if chosen and weight.requires_grad:
        return "its weight trains"
    if min(weight.shape) < _NARROWEST:
        return "it is too narrow to gain from int8"
    refusal = int8.refusal(weight.new_empty(0, dtype=torch.promote_types(weight.dtype, torch.float32)), weight)
    return refusal and f"the int8 kernel does not fit: {refusal}"


def _is_head(model: nn.Module, last: adapt.Layer) -> bool:
    """Whether the last layer to run scores many classes."""
    return len(last.weight) > last.weight.shape[1] or _scores_words(model, last)


def _scores_words(model: nn.Module, last: adapt.Layer) -> bool:
    return any(isinstance(m, nn.Embedding) and m.num_embeddings == len(last.weight) for m in model.modules())
