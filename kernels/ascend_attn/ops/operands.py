"""Turns the caller's tensors into kernel arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from ascend_attn.arguments import FLOATS, check_number, check_tensor, check_writable
from ascend_attn.device.attend.call import Scoring
from ascend_attn.device.attend.scores import WIDE_SOFTCAP
from ascend_attn.device.plan.records import LSE_LANES
from ascend_attn.device.tensors import Descale, Strides
from ascend_attn.layers.geometry import QUANTIZED_DTYPES
from ascend_attn.mods import Mods, tables_of

Scale = float | torch.Tensor | None
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
UNSCALED = Descale(None, None, None)


def rows(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A tensor [tokens, heads, dim] with its token and head strides."""
    token_stride, head_stride, _ = tensor.stride()
    return tensor, token_stride, head_stride


def cache(name: str, tensor: torch.Tensor, descale: Scale) -> tuple[Any, ...]:
    """A cache [pages, page_size, heads, dim] with its strides and scales."""
    page, slot, head, _ = tensor.stride()
    # The stride of a lone head is arbitrary, and must not select another compiled variant.
    strides = Strides(page, slot, head if tensor.shape[2] > 1 else 0)
    return tensor, strides, _descale(f"{name}_descale", descale, tensor)


def unpaged(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Keys or values [tokens, heads, dim], as a cache whose page i starts at token i."""
    token, head, _ = tensor.stride()
    return tensor, Strides(token, token, head if tensor.shape[1] > 1 else 0), UNSCALED


def _descale(name: str, scale: Scale, cache: torch.Tensor) -> Descale:
    if cache.dtype not in QUANTIZED_DTYPES:
        if scale is not None:
            raise ValueError(f"{name} is for int8 and FP8 caches, but the cache is {cache.dtype}")
        return UNSCALED
    if scale is None:
        raise ValueError(f"a cache of {cache.dtype} needs {name}")
    if not isinstance(scale, torch.Tensor):
        if check_number(name, scale) <= 0:
            raise ValueError(f"{name} must be positive, got {scale}")
        return Descale(float(scale), None, None)
    heads, dim = cache.shape[2:]
    if scale.shape not in ((), (1,), (heads,), (heads, dim)):
        raise ValueError(
            f"{name} must be a scalar or have shape {(heads,)} or {(heads, dim)}, "
            f"got {tuple(scale.shape)}"
        )
    check_tensor(name, scale, scale.shape, FLOATS, cache.device)
    head_stride = scale.stride(0) if scale.numel() > 1 else 0
    return Descale(scale, head_stride, dim if scale.dim() == 2 else None)


def scoring(
    q: torch.Tensor,
    requests: int,
    scale: float | None,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    mods: Mods,
    mod_tensors: Sequence[torch.Tensor],
) -> Scoring:
    _, heads, dim = q.shape
    by_request = None
    if isinstance(alibi_slopes, torch.Tensor) and alibi_slopes.dim() == 2:
        check_tensor("alibi_slopes", alibi_slopes, (requests, heads), FLOATS, q.device)
        by_request, alibi_slopes = alibi_slopes.contiguous(), None
    for name, vector in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if vector is not None:
            check_tensor(name, vector, (heads,), FLOATS, q.device)
    tables = tables_of(mods, mod_tensors, q.device)
    scale = dim**-0.5 if scale is None else check_number("softmax_scale", scale)
    cap = check_number("softcap", softcap, 0)
    inverse = 1 / cap if cap > WIDE_SOFTCAP else None
    return Scoring(scale, cap or None, inverse, alibi_slopes, by_request, sinks, tables)


def outputs(
    out: torch.Tensor | None, like: torch.Tensor, dim: int, with_lse: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The output for the tokens and heads of `like`, and the buffer for its log-sum-exp."""
    tokens, heads, _ = like.shape
    if out is None:
        out = like.new_empty((tokens, heads, dim))
    else:
        check_tensor("out", out, (tokens, heads, dim), (like.dtype,), like.device)
        check_writable("out", out)
    if not with_lse:
        return out, None
    return out, like.new_empty((tokens, heads, LSE_LANES.value), dtype=torch.float32)


def result(out: torch.Tensor, lse: torch.Tensor | None) -> Result:
    return out if lse is None else (out, lse[:, :, 0].T.contiguous())
