"""How the kernels address the caller's tensors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.blocks import lanes
from ascend_attn.device.plan.records import LSE_LANES, Task


class Rows(NamedTuple):
    """A tensor [tokens, heads, dim]."""

    pointer: Any
    token_stride: Any
    head_stride: Any


class Strides(NamedTuple):
    """Of a cache [pages, page_size, heads, dim]."""

    page: Any
    slot: Any
    head: Any


class Descale(NamedTuple):
    """How the values of a cache are scaled."""

    scales: Any  # None unless the cache is quantised
    head_stride: Any  # None if `scales` is a plain number
    channels: Any  # None unless each channel has a scale of its own


class Cache(NamedTuple):
    pointer: Any
    strides: Strides
    descale: Descale


class Output(NamedTuple):
    rows: Rows
    lse: Any  # float32 [tokens, heads, LSE_LANES], or None
    tokens: Any


@triton.jit
def row_at(rows: Rows, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = tl.cast(token, tl.int64) * rows.token_stride
    return rows.pointer + (offset + tl.cast(head, tl.int64) * rows.head_stride)


@triton.jit
def of_task(rows: Rows, task: Task, tile: tl.constexpr) -> Rows:
    """From a task's first token and head on."""
    first = row_at(rows, task.token, task.block * tile.heads)
    return Rows(first, rows.token_stride, rows.head_stride)


@triton.jit
def token_block(
    rows: Rows, task: Task, first_row: tl.tensor,
    count: tl.constexpr, dim: tl.constexpr, tile: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`count` rows of a tile, as one DMA. It has no lanes beyond the task's tokens."""
    heads: tl.constexpr = tile.heads // tile.kv_heads
    token = 0 if tile.paired else first_row // heads
    first = row_at(rows, token, first_row // tile.tokens if tile.paired else 0)
    token_count = tl.maximum(task.tokens - token, 0)
    if tile.kind == "prefill":  # it has one head, so the block needs no head axis
        block = tl.make_block_ptr(
            first, (token_count, dim), (rows.token_stride, 1), (0, 0), (count, dim), (1, 0)
        )
    else:
        shape = (token_count, heads, dim)
        strides = (rows.token_stride, rows.head_stride, 1)
        sizes: tl.constexpr = (count // heads, heads, dim)
        block = tl.make_block_ptr(first, shape, strides, (0, 0, 0), sizes, (2, 1, 0))
    return block


@triton.jit
def slot_at(cache: Cache, page: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = tl.cast(page, tl.int64) * cache.strides.page
    offset += tl.cast(slot, tl.int64) * cache.strides.slot
    return cache.pointer + (offset + tl.cast(head, tl.int64) * cache.strides.head)


@triton.jit
def row_descales(
    descale: Descale,
    task: Task,
    head_of_row: tl.tensor,
    dim: tl.constexpr,
    tile: tl.constexpr,
    const: tl.constexpr,
) -> tl.tensor:
    """Scales that broadcast to [rows, dim]. `head_of_row` counts from the task's first KV head."""
    if descale.head_stride is None:
        scales = descale.scales
    else:
        columns = tl.arange(0, 1) if descale.channels is None else lanes(dim, const.upstream)
        first_head = task.block * tile.heads // const.group
        at = descale.scales + first_head * descale.head_stride + columns[None, :]
        scales = tl.load(at).to(tl.float32)
        scales = tl.broadcast_to(scales, (head_of_row.shape[0], columns.shape[0]))
        for head in range(1, tile.kv_heads):
            own = head_of_row.to(tl.float32)[:, None] == tl.cast(head, tl.float32)
            scales = tl.where(own, tl.load(at + head * descale.head_stride).to(tl.float32), scales)
    return scales


@triton.jit
def widened(lse: tl.tensor) -> tl.tensor:
    return tl.broadcast_to(lse[:, None], (lse.shape[0], LSE_LANES))


@triton.jit
def store_lse(pointers: tl.tensor, lse: tl.tensor, live: tl.tensor) -> None:
    tl.store(pointers[:, None] + tl.arange(0, LSE_LANES)[None, :], widened(lse), mask=live)


@triton.jit
def store_output(
    output: Output,
    token: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    live: tl.tensor,
    const: tl.constexpr,
) -> None:
    """Store rows of a result. Either `token` or `head` is a vector; `live` is a mask or None."""
    at = (
        row_at(output.rows, token, head)[:, None] + lanes(const.v_head_dim, const.upstream)[None, :]
    )
    tl.store(at, values.to(at.dtype.element_ty), mask=live)
    if output.lse is not None:
        row = tl.cast(token, tl.int64) * const.q_heads + head
        store_lse(output.lse + row * LSE_LANES, lse, live)


@triton.jit
def store_tokens(
    output: Output, task: Task, first_row: tl.tensor, values: tl.tensor, lse: tl.tensor,
    tile: tl.constexpr, const: tl.constexpr,
) -> None:  # fmt: skip
    """Rows of a packed tile, or of a prefill tile that does not slide, up to the last token."""
    store_block(of_task(output.rows, task, tile), task, first_row, values, tile)
    if output.lse is not None:
        rows = Rows(output.lse, const.q_heads * LSE_LANES, LSE_LANES)
        store_block(of_task(rows, task, tile), task, first_row, widened(lse), tile)


@triton.jit
def store_block(
    rows: Rows, task: Task, first_row: tl.tensor, values: tl.tensor, tile: tl.constexpr
) -> None:
    heads: tl.constexpr = tile.heads // tile.kv_heads
    count: tl.constexpr = values.shape[0]
    dim: tl.constexpr = values.shape[1]
    at = token_block(rows, task, first_row, count, dim, tile)
    values = values.to(rows.pointer.dtype.element_ty)
    if tile.kind != "prefill":
        values = values.reshape(count // heads, heads, dim)
    tl.store(at, values, boundary_check=(0,))
