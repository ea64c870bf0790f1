"""Finds and loads the keys and values of one step, and sums the values under their weights."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.attend.call import Call, Keys
from ascend_attn.device.blocks import clamp, lanes
from ascend_attn.device.plan.records import Task
from ascend_attn.device.tensors import Cache, slot_at
from ascend_attn.layers.mask import visible_keys


class KeyTile(NamedTuple):
    page: Any
    slot: Any
    head: Any
    kv_head: Any  # the same head, counted from the first of the tile of queries
    start: Any  # the position of its first key
    live: Any  # how many of its keys the sequence has


@triton.jit
def unmasked_steps(call: Call, task: Task, const: tl.constexpr) -> tl.tuple:
    """The steps of a task whose keys all its rows see: the first, and one past the last."""
    bottom = task.position + task.tokens - 1
    first, _ = visible_keys(bottom, task.keys, task.request, call.scoring.tensors, const)
    _, last = visible_keys(task.position, task.keys, task.request, call.scoring.tensors, const)
    if const.mods.mask_mod is not None:
        sure_from, _ = _sure_keys(call, task, bottom, const)
        _, sure_to = _sure_keys(call, task, task.position, const)
        first, last = clamp(sure_from, first, task.keys), clamp(sure_to, -1, last)
    return tl.cdiv(first, const.keys) - task.first_tile, whole_steps(call.keys, task, last, const)


@triton.jit
def _sure_keys(call: Call, task: Task, position: tl.tensor, const: tl.constexpr) -> tl.tuple:
    """The first and the last key that `mask_mod` is sure to show, if the user's bounds say."""
    first, last = 0, -1
    if const.mods.key_bounds is not None:
        bounds = const.mods.key_bounds(task.request, position, call.scoring.tensors)
        if len(bounds) == 4:
            first, last = bounds[2], bounds[3]
    return first, last


@triton.jit
def whole_steps(keys: Keys, task: Task, last: tl.tensor, const: tl.constexpr) -> tl.tensor:
    """How many steps of a task have no key after key `last`."""
    if not const.paged:  # whatever the lengths say, such a tile must lie inside k
        last = tl.minimum(last, keys.last_page - task.source)
    return (last + 1) // const.keys - task.first_tile


@triton.jit
def locate_keys(
    keys: Keys,
    task: Task,
    step: tl.tensor,
    kv_head: tl.tensor,
    tile: tl.constexpr,
    const: tl.constexpr,
    spare: tl.tensor = False,
) -> KeyTile:
    """Inside the cache, whatever the table says. A `spare` step reads and weighs nothing."""
    start = (task.first_tile + step // tile.visits) * const.keys
    head = task.block * tile.heads // const.group + kv_head
    if not const.paged:
        page = task.source + start
        slot = 0
    else:
        row = keys.table + task.source.to(tl.int64) * keys.table_stride
        page = tl.load(row + start // const.page_size)
        slot = start % const.page_size
    page = tl.maximum(tl.minimum(page, keys.last_page), 0)
    start = tl.where(spare, task.keys, start)
    live = task.keys - start
    if not const.paged:
        live = clamp(live, 0, keys.last_page + 1 - page)
    return KeyTile(page, slot, head, kv_head, start, live)


@triton.jit
def load_keys(
    keys: Keys, at: KeyTile, dtype: tl.constexpr, masked: tl.constexpr, const: tl.constexpr
) -> tl.tuple:
    """The keys, and their rotary channels or 0. Unless `masked`, the tile must be full."""
    k = load_tile(keys.k, at, const.keys, const.head_dim, masked, const).to(dtype)
    rope = 0
    if const.rope_dim > 0:
        rope = load_tile(keys.k_rope, at, const.keys, const.rope_dim, masked, const)
    return k, rope


@triton.jit
def load_values(
    keys: Keys, at: KeyTile, k: tl.tensor, masked: tl.constexpr, const: tl.constexpr
) -> tl.tensor:
    v = k
    if not const.latent:
        v = load_tile(keys.v, at, const.keys, const.v_head_dim, masked, const).to(k.dtype)
    return v


@triton.jit
def load_channels(
    keys: Keys, at: KeyTile, first: tl.tensor, columns: tl.constexpr, const: tl.constexpr
) -> tl.tensor:
    """Some channels of the values, read anew even where the keys hold them."""
    cache = keys.k if const.latent else keys.v
    some = Cache(cache.pointer + first, cache.strides, cache.descale)
    return load_tile(some, at, const.keys, columns, True, const)


@triton.jit
def add_values(weighted: tl.tensor, weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    """`weighted` may be None."""
    return tl.dot(weights.to(values.dtype), values, weighted, input_precision="ieee")


@triton.jit
def load_tile(
    cache: Cache,
    at: KeyTile,
    rows: tl.constexpr,
    dim: tl.constexpr,
    masked: tl.constexpr,
    const: tl.constexpr,
) -> tl.tensor:
    """Slots past the end may hold NaN, which a weight of zero would not cancel: they read as 0."""
    first = slot_at(cache, at.page, at.slot, at.head)
    if masked and not const.paged and not const.upstream:
        # The tile may overhang the tensor's end. A block pointer has no lane there.
        strides = (cache.strides.slot, 1)
        block = tl.make_block_ptr(first, (at.live, dim), strides, (0, 0), (rows, dim), (1, 0))
        tile = tl.load(block, boundary_check=(0,), padding_option="zero")
    else:
        row = tl.arange(0, rows)[:, None]
        inside = clamp(at.live - 1, 0, row) if masked and not const.paged else row
        block = first + inside * cache.strides.slot + lanes(dim, const.upstream)[None, :]
        tile = tl.load(block, mask=row < at.live, other=0.0) if masked else tl.load(block)
    return tile
