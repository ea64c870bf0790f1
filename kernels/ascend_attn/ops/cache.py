"""Writes keys and values into a paged cache."""

import functools
from typing import Any

import torch

from ascend_attn.arguments import (
    check_chip_reads,
    check_device,
    check_rank,
    check_tensor,
    check_writable,
)
from ascend_attn.chips import current_chip
from ascend_attn.device.write import WriteConstants, write_kernel
from ascend_attn.launch import launch
from ascend_attn.layers.geometry import Geometry
from ascend_attn.ops import operands
from ascend_attn.ops.gradients import tie_cache
from ascend_attn.ops.operands import Scale
from ascend_attn.runtime import upstream_triton
from ascend_attn.tiling.budget import Budget, largest_divisor
from ascend_attn.tiling.choice import budget_for, subject_of
from ascend_attn.tracing.operators import NOTHING, operator

_RUN = 16  # divides every page size
# Otherwise a cast to int8 pads each side of its block to 32, and overflows the buffer.
_INT8_OPTIONS = {"disable_size_align_for_cast": True}
_SLOT_DTYPES = (torch.int32, torch.int64)


@operator(NOTHING, "k_cache", "v_cache")
def reshape_and_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *,
    k_descale: Scale = None,
    v_descale: Scale = None,
) -> None:
    """Put token i at slot_mapping[i], or nowhere if that lies outside the cache, as -1 does."""
    check_rank("key", key, ("tokens", "kv_heads", "dim"))
    check_rank("value", value, ("tokens", "kv_heads", "dim"))
    check_rank("k_cache", k_cache, ("pages", "page_size", "kv_heads", "dim"))
    check_rank("slot_mapping", slot_mapping, ("tokens",))
    tokens, heads, dim = key.shape
    pages, page_size, _, _ = k_cache.shape
    v_dim, slots, device = value.shape[2], slot_mapping.shape[0], key.device
    chip = current_chip()
    budget = budget_for(subject_of("write", heads, v_dim), chip)
    const = _constants(budget, heads, dim, page_size, key.dtype, k_cache.dtype, v_dim)
    check_device(device)
    check_tensor("key", key, (tokens, heads, dim), (key.dtype,), device)
    check_tensor("value", value, (tokens, heads, v_dim), (key.dtype,), device)
    check_tensor("k_cache", k_cache, (pages, page_size, heads, dim), (k_cache.dtype,), device)
    check_tensor("v_cache", v_cache, (pages, page_size, heads, v_dim), (k_cache.dtype,), device)
    check_tensor("slot_mapping", slot_mapping, (slots,), _SLOT_DTYPES, device)
    check_writable("k_cache", k_cache)
    check_writable("v_cache", v_cache)
    if slots > tokens:
        raise ValueError(f"slot_mapping has {slots} slots, but key has only {tokens} tokens")
    check_chip_reads(k_cache.dtype, chip)
    caches = (*operands.cache("k", k_cache, k_descale), *operands.cache("v", v_cache, v_descale))
    for cache in k_cache, v_cache:
        tie_cache(cache, key, value, k_descale, v_descale)
    if slots:
        rows = (*operands.rows(key), *operands.rows(value))
        places = (slot_mapping, slots, pages, const)
        options = _INT8_OPTIONS if k_cache.dtype == torch.int8 else {}
        launch(write_kernel, chip.vector_cores, *rows, *caches, *places, options=options)


@functools.lru_cache(maxsize=256)
def _constants(budget: Budget, heads: int, dim: int, page_size: int, *rest: Any) -> WriteConstants:
    if not page_size:
        raise ValueError("page size must be a positive multiple of 16, got 0")
    g = Geometry(heads, heads, dim, page_size, *rest)
    rows = budget.written_rows(g)
    run = largest_divisor(_RUN, rows)
    moves = run, largest_divisor(heads, rows // run), largest_divisor(heads, rows)
    return WriteConstants(page_size, heads, dim, g.v_head_dim, *moves, upstream_triton())
