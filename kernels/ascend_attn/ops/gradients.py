"""The kernels are forward only. Their results say so to anyone who asks for a gradient.

The error waits for `backward()`, so that inference works with or without `torch.no_grad()`.
"""

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

# For each cache that was written from values with a gradient: an empty tensor that leads to them.
_written: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()


def refuse_gradient() -> NoReturn:
    raise RuntimeError(
        "ascend-attn is forward only, so no gradient can pass through it. "
        "Train with another attention, or detach its inputs."
    )


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse_gradient()

    jvp = backward


def tie_results(results: tuple[Tensor | None, ...], *inputs: Any) -> None:
    """Have autograd see the results, yet to be filled, as computed from the inputs."""
    if torch.is_inference_mode_enabled():
        return
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if _written:
        tensors += [_written[s] for s in map(Tensor.untyped_storage, tensors) if s in _written]
    if sources := _with_gradients(tensors):
        for result in results:
            if result is not None:
                _ForwardOnly.apply(result, *sources)


def tie_cache(cache: Tensor, *inputs: Any) -> None:
    """The same for later reads of a cache, which may be a view that autograd cannot change."""
    if not torch.is_inference_mode_enabled() and (sources := _with_gradients(inputs)):
        _written[cache.untyped_storage()] = _ForwardOnly.apply(torch.empty(0), *sources)


def _with_gradients(values: Any) -> list[Tensor]:
    recording = torch.is_grad_enabled()
    return [
        each
        for each in values
        if isinstance(each, Tensor)
        and ((recording and each.requires_grad) or unpack_dual(each).tangent is not None)
    ]
