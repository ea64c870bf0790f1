"""Everything that a call would give the device to do, with no kernel run."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ascend_attn.launch import Launch, intercept


class Recording(NamedTuple):
    launches: list[Launch]
    copies: list[int]  # the bytes that each PyTorch operator reads and writes


class _Operators(TorchDispatchMode):
    def __init__(self, copies: list[int]) -> None:
        super().__init__()
        self.copies = copies

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not op.is_view and "empty" not in op.name():
            leaves = tree_leaves((args, kwargs, result))
            tensors = {id(each): each for each in leaves if isinstance(each, torch.Tensor)}
            self.copies.append(sum(each.nbytes for each in tensors.values()))
        return result


def record(call: Callable[[], Any]) -> Recording:
    """Our launches pass our hook, and a peer's `kernel[grid]`."""
    recording = Recording([], [])

    def recorder(kernel: Any, grid: Any) -> Callable[..., None]:
        def note(*args: Any, **keywords: Any) -> None:
            signature = inspect.signature(kernel.fn)
            options = {name: keywords.pop(name) for name in keywords.keys() - signature.parameters}
            bound = signature.bind(*args, **keywords)
            bound.apply_defaults()
            programs = grid(bound.arguments) if callable(grid) else grid
            recording.launches.append(Launch(kernel, tuple(programs), bound.args, options))

        return note

    peer_hook = patch("triton.runtime.jit.KernelInterface.__getitem__", recorder)
    with intercept(recording.launches.append), peer_hook, _Operators(recording.copies):
        call()
    return recording
