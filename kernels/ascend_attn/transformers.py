"""Importing this lets a model of transformers take `attn_implementation="ascend_attn"`.

It gets the mask that transformers makes for SDPA, and boils it down to the first and the last key
of each query. So windows, chunks, padding and images all skip the keys that they hide.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ascend_attn import varlen_attention
from ascend_attn.mods import read

NAME = "ascend_attn"
_ROWS = tl.constexpr(2)  # of our batch for each sequence: see `_as_tokens`


class _Summary(NamedTuple):
    """Of a mask [batch, 1, queries, keys], as `mod_tensors`. All are int32."""

    shift: Tensor  # the position of the first query
    first: Tensor  # [batch, queries]
    last: Tensor
    shown: Tensor  # [batch, keys]: 0 for a key that no query sees


@triton.jit
def _key_bounds(request: tl.tensor, query: tl.tensor, tensors: tl.tuple) -> tl.tuple:
    row, index = request // _ROWS, query - read(tensors[0], 0)
    return read(tensors[1], row, index), read(tensors[2], row, index)


@triton.jit
def _skip_holes(
    request: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor, tensors: tl.tuple
) -> tl.tensor:
    first, last = _key_bounds(request, query, tensors)
    return (key >= first) & (key <= last) & (read(tensors[3], request // _ROWS, key) == 1)


_options_of_masks = WeakTensorKeyDictionary()  # all layers of a pass are given the same mask


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    if dropout:
        raise ValueError("ascend-attn has no dropout: call model.eval()")
    if others.get("position_bias") is not None:
        raise ValueError("ascend-attn takes no position_bias: choose another attn_implementation")
    batch, _, queries, _ = query.shape
    if attention_mask is None:  # then, as in SDPA, the first query stands at the first key
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options: dict[str, Any] = {"causal": causal and queries > 1}
        if options["causal"]:
            key, value = key[:, :, :queries], value[:, :, :queries]
    else:
        options = _mask_options(attention_mask, batch, queries, key.shape[2])
    k, v, cu_seqlens_k = _as_tokens(key, value)
    rows = torch.arange(len(cu_seqlens_k), dtype=torch.int32, device=query.device)
    out: Any = varlen_attention(
        query.transpose(1, 2).flatten(0, 1).contiguous(),
        *(k, v),
        cu_seqlens_q=(rows + 1) // _ROWS.value * queries,
        cu_seqlens_k=cu_seqlens_k,
        softmax_scale=scaling,
        softcap=softcap or 0.0,
        sinks=s_aux,
        **options,
    )
    return out.unflatten(0, (batch, queries)), None


def _as_tokens(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views [tokens, heads, dim] with their offsets, so that a cache is not copied.

    One head's tokens run on through the other heads to the next sequence. That gap is a row too,
    which has no queries.
    """
    key, value = key.contiguous(), value.contiguous()
    batch, heads, keys, _ = key.shape
    tokens = ((batch - 1) * heads + 1) * keys
    k, v = (
        each.as_strided((tokens, heads, dim), (dim, keys * dim, 1))
        for each, dim in ((key, key.shape[-1]), (value, value.shape[-1]))
    )
    rows = torch.arange(_ROWS.value * batch, dtype=torch.int32, device=key.device)
    return k, v, (rows // _ROWS.value * heads + rows % _ROWS.value) * keys


def _mask_options(mask: Tensor, batch: int, queries: int, keys: int) -> dict[str, Any]:
    known = _options_of_masks.get(mask)
    state = batch, queries, keys, None if mask.is_inference() else mask._version
    if known is None or known[0] != state:
        if mask.dim() != 4 or mask.shape[1] != 1:
            raise ValueError(f"the mask must be [batch, 1, queries, keys], got {tuple(mask.shape)}")
        seen = _as_booleans(mask[:, 0, :, :keys]).expand(batch, queries, keys)
        known = _options_of_masks[mask] = state, _summarise(seen)
    return known[1]


def _as_booleans(mask: Tensor) -> Tensor:
    if mask.is_floating_point() and ((mask != 0) & (mask > -1e4)).any():
        raise ValueError("ascend-attn takes a mask that hides keys, not one that holds a bias")
    return mask == 0 if mask.is_floating_point() else mask.bool()


def _summarise(seen: Tensor) -> dict[str, Any]:
    _, queries, keys = seen.shape
    shown, live = seen.any(1), seen.any(2)
    first, last = seen.byte().argmax(2), keys - 1 - seen.flip(2).byte().argmax(2)
    # Neither bound may fall. A query that sees nothing is padding, whose result is not used.
    first = first.where(live, keys).flip(1).cummin(1).values.flip(1)
    last = last.where(live, -1).cummax(1).values
    key = torch.arange(keys, device=seen.device)
    between = (key >= first[..., None]) & (key <= last[..., None]) & live[..., None]
    holes = not torch.equal(between, seen)
    if holes and not torch.equal(between & shown[:, None], seen):
        raise ValueError(
            "ascend-attn takes masks in which a query sees one run of keys, but for padding, and "
            "no run starts or ends before the last: choose another attn_implementation"
        )
    summary = _Summary(first.new_tensor([keys - queries]), first, last, shown)
    return {
        "key_bounds": _key_bounds,
        "mask_mod": _skip_holes if holes else None,
        "mod_tensors": [each.int().contiguous() for each in summary],
    }


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
