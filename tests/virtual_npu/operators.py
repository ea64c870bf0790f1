"""PyTorch's operators for the NPU device. Each runs its CPU kernel on the device's memory."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.virtual_npu import memory, stream

aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ACCEPT_CPU_INDICES = (aten.index, aten._index_put_impl_)
_fallback_library = torch.library.Library("_", "IMPL")
_aten_library = torch.library.Library("aten", "IMPL")


def register_operators():
    _fallback_library.fallback(_run_operator, "PrivateUse1")
    for name, kernel in {
        "empty.memory_format": _create_empty,
        "empty_strided": _create_empty_strided,
        "resize_": _resize_tensor,
        "_to_copy": _convert_tensor,
        "_copy_from": _copy_tensor,
        "_local_scalar_dense": lambda tensor: tensor.cpu().item(),
        "record_stream": lambda tensor, stream: None,
    }.items():
        _aten_library.impl(name, kernel, "PrivateUse1")


def _create_empty(size, *, dtype=None, **_):
    return _create_empty_strided(size, torch.empty(size, device="meta").stride(), dtype=dtype)


def _create_empty_strided(size, stride, *, dtype=None, **_):
    layout = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    tensor = torch._C._acc.create_empty_tensor([0], layout.dtype)
    return tensor.set_(memory.allocate_storage(layout.untyped_storage().nbytes()), 0, size, stride)


def _resize_tensor(tensor, size, **_):
    if tensor.shape != tuple(size):
        if tensor.numel():
            raise NotImplementedError("the virtual NPU resizes only empty tensors")
        tensor.set_(_create_empty(size, dtype=tensor.dtype))
    return tensor


def _convert_tensor(tensor, *, non_blocking=False, **options):
    """A non-blocking copy would allocate pinned memory, which a Python backend cannot provide."""
    return aten._to_copy.default.redispatch(_CPU_KEY, tensor, **options)


def _copy_tensor(source, target, non_blocking=False):
    stream.raise_deferred_error()
    if source.device != target.device and not non_blocking:
        stream.synchronize()
    stream.submit_task(partial(torch.Tensor.copy_, move_to_host(target), move_to_host(source)))
    return target


def _run_operator(op, *args, **kwargs):
    if op.is_view or torch.Tag.inplace_view in op.tags:  # these kernels touch no element
        return op.redispatch(_CPU_KEY, *args, **kwargs)
    stream.raise_deferred_error()
    inputs = _get_tensors((args, kwargs))
    if op.overloadpacket not in _ACCEPT_CPU_INDICES and any(x.is_cpu and x.dim() for x in inputs):
        raise RuntimeError(f"{op} expects all tensors to be on the same device")

    pairs = zip(op._schema.arguments, args, strict=False)
    if any(str(each.type) == "Tensor" and not torch.is_tensor(value) for each, value in pairs):
        op = op.overloadpacket  # a wrapped scalar arrives as a number, which needs another overload

    # During capture only the shapes are computed, so an operator that needs values fails.
    convert = _move_to_meta if stream.is_capturing() else move_to_host
    host_args, host_kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
    host_result = op(*host_args, **host_kwargs)
    originals = dict(zip(map(id, _get_tensors((host_args, host_kwargs))), inputs, strict=True))

    def to_device(host):
        tensor = originals.get(id(host))
        if tensor is None:
            tensor = _create_empty_strided(host.shape, host.stride(), dtype=host.dtype)
        elif tensor.shape == host.shape:
            return tensor
        _resize_tensor(tensor, host.shape)
        return tensor if host.is_meta else tensor.copy_(host)

    result = tree_map_only(torch.Tensor, to_device, host_result)
    if stream.is_capturing():
        recorded = tree_map_only(torch.Tensor, move_to_host, (args, kwargs, result))
        stream.submit_task(partial(_replay_operator, op, *recorded))
    return result


def _replay_operator(op, args, kwargs, result):
    for fixed, fresh in zip(_get_tensors(result), _get_tensors(op(*args, **kwargs)), strict=True):
        fixed.copy_(fresh)


def move_to_host(tensor):
    return tensor if tensor.is_cpu else memory.get_host_alias(tensor)


def _move_to_meta(tensor):
    if tensor.is_cpu:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _get_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
