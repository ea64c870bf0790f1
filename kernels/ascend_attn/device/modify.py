"""Runs the user's functions with no plan and no tiles, for the reference and to count work."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ascend_attn.mods import Mods, tables_of
from ascend_attn.runtime import device_type

_ROWS, _KEYS = tl.constexpr(16), tl.constexpr(256)


def modify(
    scores: torch.Tensor,
    request: int,
    queries: torch.Tensor,
    keys: torch.Tensor,
    mods: Mods,
    tensors: Sequence[torch.Tensor],
) -> torch.Tensor:
    """`scores` are [heads, queries, keys], and the other two are positions."""
    rows, columns = -len(queries) % _ROWS.value, -len(keys) % _KEYS.value
    pad, device = torch.nn.functional.pad, device_type()
    padded = pad(scores.float(), (0, columns, 0, rows)).contiguous().to(device)
    positions = pad(queries, (0, rows)).int().to(device), pad(keys, (0, columns)).int().to(device)
    tables = tables_of(mods, [each.to(device) for each in tensors], padded.device)
    heads, height, width = padded.shape
    _kernel[heads, height // _ROWS.value](padded, request, *positions, width, tables, *mods)
    return padded[:, : len(queries), : len(keys)].to(scores)


@triton.jit(do_not_specialize=("request", "width"))
def _kernel(
    scores: tl.tensor, request: int, queries: tl.tensor, keys: tl.tensor, width: int,
    tensors: tl.tuple, score_mod: tl.constexpr, mask_mod: tl.constexpr, key_bounds: tl.constexpr,
) -> None:  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)[:, None]
    query = tl.load(queries + row)
    for first in range(0, width, _KEYS):
        column = first + tl.arange(0, _KEYS)[None, :]
        at = scores + (head * tl.num_programs(1) * _ROWS + row) * width + column
        score, key = tl.load(at), tl.load(keys + column)
        if score_mod is not None:
            score = score_mod(score, request, head, query, key, tensors)
        if mask_mod is not None:
            seen = mask_mod(request, head, query, key, tensors)
            score = tl.where(seen, score, float("-inf"))
        if key_bounds is not None:
            bounds = key_bounds(request, query, tensors)
            score = tl.where((key >= bounds[0]) & (key <= bounds[1]), score, float("-inf"))
        tl.store(at, score)


def user_bounds(
    key_bounds: Any, request: int, queries: torch.Tensor, tensors: Sequence[torch.Tensor]
) -> torch.Tensor:
    """[2, queries] on the CPU: the first and the last key for each of these positions."""
    padded = torch.nn.functional.pad(queries, (0, -len(queries) % _KEYS.value)).int()
    bounds = padded.repeat(2, 1).to(device_type())
    moved = [each.to(bounds.device) for each in tensors]
    tables = tables_of(Mods(key_bounds=key_bounds), moved, bounds.device)
    _bounds_kernel[len(padded) // _KEYS.value,](bounds, request, tables, key_bounds)
    return bounds[:, : len(queries)].cpu()


@triton.jit(do_not_specialize=("request",))
def _bounds_kernel(
    bounds: tl.tensor, request: int, tensors: tl.tuple, key_bounds: tl.constexpr
) -> None:
    at = bounds + tl.program_id(0) * _KEYS + tl.arange(0, _KEYS)
    query = tl.load(at)
    sides = key_bounds(request, query, tensors)
    tl.store(at, query * 0 + sides[0])
    tl.store(at + tl.num_programs(0) * _KEYS, query * 0 + sides[1])
