"""Replaces ATen's CUDA kernels with its CPU kernels, under CUDA's rules about devices and waiting."""

import warnings

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tests.simulated.memory import on_device, on_host
from tests.simulated.stream import stream

# Their result's size or a status is read back. The solvers also wait in `_linalg_check_errors`, which is counted apart.
_WAITING = {
    *("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "histc", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_svd", "_linalg_eigh", "linalg_lstsq"),
    *("_cholesky_solve_helper", "cholesky_inverse"),
}
_INDEXING = {"index", "_index_put_impl_"}
_MATMULS = {"mm", "bmm", "addmm"}
_ALLOCATING = {"empty", "empty_strided"}
# These have no CUDA kernel of their own, but reach the GPU's libraries directly.
_COMPOSITE = ["copy_", "convolution", "convolution_backward", "_scaled_dot_product_flash_attention_for_cpu"]
_COMPOSITE += ["_scaled_dot_product_flash_attention_for_cpu_backward"]
_METADATA = {"set_", "is_set_to", "record_stream", "resize_"}


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _tf32(value):
    if not isinstance(value, Tensor) or value.dtype != torch.float32:
        return value
    return ((value.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def _check_devices(name, args, kwargs):
    if name == "copy_":
        target, source = args[:2]
        # A pinned copy that does not block is queued. PyTorch waits for any other.
        if target.device != source.device and target.numel() and not (args[2:] or (kwargs.get("non_blocking"),))[0]:
            stream.wait(f"a copy to {target.device}")
        elif source.is_cpu and stream.graph:
            raise RuntimeError("a graph would read this host memory again at each launch")
        return
    if name in _INDEXING:
        indices = _tensors(args[1])
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            stream.wait("an index on the host, or a mask")
        if args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        args = args[0], *args[2:]
    if any(tensor.is_cpu and tensor.ndim for tensor in _tensors(args, kwargs)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
    if name in _WAITING:
        stream.wait(name)


def _kernel(op):
    name, schema = op._schema.name.removeprefix("aten::"), op._schema
    written = [(i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]

    def kernel(*args, **kwargs):
        _check_devices(name, args, kwargs)
        host_args, host_kwargs = on_host(args), on_host(kwargs)

        if name.startswith("bitwise_") and op._overloadname.startswith("Tensor"):
            host_args[1] = torch.as_tensor(host_args[1])  # the dispatcher has unwrapped a Python number

        if op is torch.ops.aten.mm.dtype:  # which a CPU lacks
            return torch.mm(*(x.to(args[2]) for x in args[:2]))

        def call():
            given = (
                [_tf32(a) for a in host_args]
                if name in _MATMULS and torch.backends.cuda.matmul.allow_tf32
                else host_args
            )
            # Only the arithmetic is borrowed from the CPU.
            with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
                return op(*given, **host_kwargs)

        if stream.graph:
            stream.graph.held.append(args)
        if name in _ALLOCATING:
            return on_device(_held(call()))
        if written:
            pairs = [(args[i], host_args[i]) if i < len(args) else (kwargs[n], host_kwargs[n]) for i, n in written]
            if schema.returns and not schema.returns[0].alias_info:
                return on_device(_functional(name, call, [host for _, host in pairs]))
            stream.launch(name, call)
            for given, host in pairs:
                if isinstance(given, Tensor) and given.is_cuda and given.shape != host.shape:
                    _adopt(given, on_device(host))
            returned = [given for given, _ in pairs][: len(schema.returns)]
            return tuple(returned) if len(returned) > 1 else next(iter(returned), None)
        return on_device(_functional(name, call, []))

    return kernel


def _held(value):
    if stream.graph:
        stream.graph.held.append(value)
    return value


def _functional(name, call, written):
    if not stream.graph:
        stream.launch(name, lambda: None)
        return call()
    # A capture needs the results' shapes, but no values: it draws no random number, and leaves zeros.
    before = [(tensor, tensor.clone()) for tensor in _tensors(written)]
    with torch.random.fork_rng([]):
        results = call()
    for tensor, values in before:
        tensor.copy_(values)
    for result in _tensors(results):
        result.zero_()
    stream.launch(name, lambda: [old.copy_(new) for old, new in zip(_tensors(results), _tensors(call()), strict=True)])
    return results


def _adopt(tensor, other):
    """An `out=` tensor or a `resize_` that needed more memory."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        tensor.set_(other)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        _adopt(tensor, on_device(on_host(tensor).clone().resize_(size, memory_format=memory_format)))
    return tensor


def install():
    """The result must be kept, or the kernels go."""
    library = torch.library.Library("aten", "IMPL")
    names = [n.removeprefix("aten::") for n in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")]
    with warnings.catch_warnings(action="ignore"):
        for name in dict.fromkeys([*(name for name in names if "::" not in name), *_COMPOSITE]):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not (op.is_view or packet in _METADATA):
                library.impl(name, _kernel(op), "CUDA")
        library.impl("resize_", _resize, "CUDA")
        library.impl("record_stream", lambda *_: None, "CUDA")
    return library
