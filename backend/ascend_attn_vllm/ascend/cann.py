"""CANN's attention operator on our view of the cache, called as vllm-ascend calls it for prompts.

It needs torch-npu, but not vLLM, so that `ascend-attn tune` can time it.
"""

import functools
from typing import Any, NamedTuple

import torch

from ascend_attn.layers.mask import Mask
from ascend_attn.samples import Layer

_NO_MASK, _CAUSAL, _BAND = 0, 3, 4  # values of sparse_mode; both masks align with the last key
_MASK_SIZE = 2048  # either mask is given as one triangle of this size, whatever the lengths


class Prompts(NamedTuple):
    """Rows whose exact lengths are known on the host."""

    query_ends: list[int]
    key_lengths: list[int]
    block_table: torch.Tensor


def takes(layer: Layer) -> bool:
    """Whether the operator computes this layer's attention, on its cache as it lies."""
    g = layer.geometry
    plain = not (layer.softcap or layer.alibi or layer.sinks or g.batch_invariant or g.latent)
    cache = g.paged and not g.quantized and g.dtype.itemsize == 2
    heads = g.head_dim == g.v_head_dim <= 256 and not g.ragged
    return (
        plain
        and cache
        and heads
        and g.mask.causal
        and g.mask.uses_only("window")
        and not layer.mods_module
    )


def prefill(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    prompts: Prompts,
    mask: Mask,
    scale: float,
) -> torch.Tensor:
    """The caches are views of [pages, page_size, kv_heads, dim], in either order in memory."""
    import torch_npu

    _, page_size, kv_heads, dim = keys.shape
    rows_whole = keys.stride(1) == kv_heads * dim
    key, value = (c.flatten(2) if rows_whole else c.transpose(1, 2) for c in (keys, values))
    result, _ = torch_npu.npu_fused_infer_attention_score(
        query,
        key,
        value,
        input_layout="TND",
        num_heads=query.shape[1],
        num_key_value_heads=kv_heads,
        scale=scale,
        block_table=prompts.block_table,
        block_size=page_size,
        actual_seq_lengths=prompts.query_ends,
        actual_seq_lengths_kv=prompts.key_lengths,
        **mask_arguments(mask, query.device),
    )
    return result


def mask_arguments(mask: Mask, device: torch.device) -> dict[str, Any]:
    left, right = mask.window_size
    if left < 0 and not mask.causal:
        return {"sparse_mode": _NO_MASK}
    if left < 0:
        return {"sparse_mode": _CAUSAL, "atten_mask": _triangle(device)}
    band = {"pre_tokens": left, "next_tokens": 0 if mask.causal else right}
    return {"sparse_mode": _BAND, "atten_mask": _triangle(device), **band}


@functools.cache
def _triangle(device: torch.device) -> torch.Tensor:
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8).triu(1).to(device)
