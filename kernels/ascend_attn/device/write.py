"""The cache write: whole rows at a time, and runs of neighbouring slots together."""

from typing import NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.blocks import lanes
from ascend_attn.device.tensors import Cache, Descale, Rows, Strides, row_at, slot_at
from ascend_attn.launch import profiled_as


class WriteConstants(NamedTuple):
    page_size: int
    heads: int
    head_dim: int
    v_head_dim: int
    run: int  # tokens that move together when their slots are neighbours
    run_heads: int  # heads in one move of a run
    token_heads: int  # and in one move of a lone token
    upstream: bool


@triton.jit(
    repr=profiled_as("write"),
    do_not_specialize=(
        "key", "key_token", "key_head", "value", "value_token", "value_head",
        "k", "v", "slots", "tokens", "pages",
    )
)  # fmt: skip
def write_kernel(
    key: tl.tensor, key_token: int, key_head: int,
    value: tl.tensor, value_token: int, value_head: int,
    k: tl.tensor, k_strides: Strides, k_descale: Descale,
    v: tl.tensor, v_strides: Strides, v_descale: Descale,
    slots: tl.tensor, tokens: int, pages: int, const: tl.constexpr,
) -> None:  # fmt: skip
    sources = (Rows(key, key_token, key_head), Rows(value, value_token, value_head))
    caches = (Cache(k, k_strides, k_descale), Cache(v, v_strides, v_descale))
    limit = tl.cast(pages, tl.int64) * const.page_size
    portion = tl.cdiv(tokens, tl.num_programs(0))
    if portion > const.run // 2:
        portion = tl.cdiv(portion, const.run) * const.run
    begin = tl.program_id(0) * portion
    end = tl.minimum(begin + portion, tokens)
    for first in range(begin, end, const.run):
        last = tl.minimum(first + const.run, end)
        slot = tl.load(slots + first).to(tl.int64)
        together = (last - first == const.run) & (slot >= 0) & (slot < limit)
        together &= slot % const.page_size + const.run <= const.page_size
        for token in range(first + 1, last):
            together &= tl.load(slots + token) == slot + (token - first)
        if together:
            _write(sources, caches, first, slot, const.run, const.run_heads, const)
        else:
            for token in range(first, last):
                own = tl.load(slots + token).to(tl.int64)
                if (own >= 0) & (own < limit):
                    _write(sources, caches, token, own, 1, const.token_heads, const)


@triton.jit
def _write(
    sources: tl.tuple,
    caches: tl.tuple,
    token: tl.tensor,
    slot: tl.tensor,
    tokens: tl.constexpr,
    heads: tl.constexpr,
    const: tl.constexpr,
) -> None:
    page = slot // const.page_size
    step = tl.arange(0, tokens)[:, None, None]
    for first in range(0, const.heads, heads):
        head = first + lanes(heads, const.upstream)[None, :, None]
        place = (token + step, page, slot % const.page_size + step, head)
        _move(sources[0], caches[0], place, const.head_dim, const.upstream)
        _move(sources[1], caches[1], place, const.v_head_dim, const.upstream)


@triton.jit
def _move(
    source: Rows, cache: Cache, place: tl.tuple, dim: tl.constexpr, upstream: tl.constexpr
) -> None:
    token, page, slot, head = place
    # To cast rows that end within 32 bytes, A2 pads a block to 32 rows, and wide ones overflow.
    tail: tl.constexpr = dim % 32 if cache.descale.scales is not None and dim > 256 else 0
    for part in tl.static_range(2 if tail else 1):
        column = part * (dim - tail) + lanes(tail if part else dim - tail, upstream)[None, None, :]
        values = tl.load(row_at(source, token, head) + column)
        if cache.descale.scales is not None:
            values = _quantize(values, cache.descale, head, column, cache.pointer.dtype.element_ty)
        tl.store(slot_at(cache, page, slot, head) + column, values)


@triton.jit
def _quantize(
    values: tl.tensor, descale: Descale, head: tl.tensor, column: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    if descale.head_stride is None:
        scales = descale.scales
    elif descale.channels is None:
        scales = tl.load(descale.scales + head * descale.head_stride)
    else:
        scales = tl.load(descale.scales + head * descale.head_stride + column)
    values = values.to(tl.float32) / tl.cast(scales, tl.float32)
    if dtype == tl.int8:
        # The cast truncates. Adding 1.5 * 2**23 leaves no bits for a fraction, and so rounds.
        values = (tl.clamp(values, -128.0, 127.0, tl.PropagateNan.ALL) + 12582912.0) - 12582912.0
    else:
        values = tl.clamp(values, -448.0, 448.0, tl.PropagateNan.ALL)
    return values.to(dtype)
