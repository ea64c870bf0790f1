"""The tiles of the automatic schedule: the largest of a chip that the budget holds."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ascend_attn.chips import Chip
from ascend_attn.layers.geometry import Geometry
from ascend_attn.runtime import upstream_triton
from ascend_attn.tiling.budget import SAFEST, Budget, largest_divisor
from ascend_attn.tiling.tiling import Kind, Tile, Tiling

# Sink loop-invariant work into the loops, and do not cut a tile's rows into smaller passes.
ONE_PASS = (("enable_ubuf_saving", True), ("tile_mix_vector_loop", 1))
TWO_PASSES = (("enable_ubuf_saving", True), ("tile_mix_vector_loop", 2))
ONE_SLOT = (("buf_slot_num_of_crosscore", 1), ("buf_slot_num_of_veccore", 1))
_WHOLE_ROWS = (("compile_mode", "simd"),)  # or else A5 gathers rows of 16 element by element

# The fields are decode, packed, prefill, keys, span, tall_span and options.
_A2_LARGEST = Tiling(16, (32, 64, 128), 128, 128, 2, 2, ONE_PASS)
_A5_LARGEST = Tiling(16, (32, 128), 128, 128)
_SAFEST = Tiling(0, (16,), 16, 16)

# MLA with 64 heads or more on a rank: each pass over the latent cache serves 64 of them. These
# options make the compiler keep fewer buffers than the budget counts. A5 has no room for a decode
# tile beside the packed one.
_A2_MANY_HEADS = Tiling(64, (64,), 32, 128, 1, 1, TWO_PASSES)
_A5_MANY_HEADS = Tiling(0, (64,), 32, 128, 1, 1, ONE_SLOT)


@functools.lru_cache(maxsize=256)  # a call with no plan asks each time
def built_in(geometry: Geometry, budget: Budget) -> Tiling:
    if budget.caution == SAFEST:
        return _SAFEST
    tiling = _largest_held(geometry, budget)
    if _has_many_latent_heads(geometry) and not budget.caution:
        many = _A5_MANY_HEADS if budget.chip.registers else _A2_MANY_HEADS
        tiling = replace(many, keys=math.gcd(geometry.page_size, many.keys))
    if geometry.batch_invariant:
        rows = min(tiling.packed[0], tiling.prefill)
        tiling = replace(tiling, decode=0, packed=(rows,), prefill=rows)
    return tiling


def tiles_of(g: Geometry, tiling: Tiling, chip: Chip) -> Iterator[Tile]:
    # Ragged queries are loaded as a block of whole tokens, which must fill each pass.
    packed = math.gcd(g.group, 16) if g.ragged else largest_divisor(g.group, tiling.packed[-1])
    shapes: list[tuple[Kind, int, int]]
    shapes = [("packed", rows, packed) for rows in tiling.packed if rows >= packed]
    shapes.append(("prefill", tiling.prefill, 1))
    if heads := tiling.decode and _decode_heads(g, chip.registers, packed, tiling.decode):
        shapes.insert(0, ("decode", heads, heads))
    for kind, rows, heads in shapes:
        yield Tile(
            kind=kind,
            rows=rows,
            keys=tiling.keys,
            span=tiling.tall_span if rows > tiling.packed[0] and heads > 1 else tiling.span,
            tokens=rows // heads,
            heads=heads,
            kv_heads=max(heads // g.group, 1),
            visits=max(heads // g.group, 1),
            direct=kind != "packed",
            tall=kind == "prefill",
        )


def may_span(geometry: Geometry, chip: Chip) -> bool:
    """Whether a round may have several steps. A5's compiler rejects that."""
    return not chip.registers and not (geometry.batch_invariant and geometry.mask.hides_early_keys)


def _largest_held(g: Geometry, budget: Budget) -> Tiling:
    """The most keys that leave room for 32 rows, then the most rows, then the longest rounds."""
    largest = _A5_LARGEST if budget.chip.registers else _A2_LARGEST
    span = largest.span if may_span(g, budget.chip) else 1

    def held(kind: Kind, rows: int, keys: int, span: int = 1) -> bool:
        return budget.holds(g, Tile(kind, rows, keys, span))

    keys = _first(size for size in _halves(largest.keys) if held("packed", 32, size))
    keys = math.gcd(g.page_size, keys)
    prefill = _first(rows for rows in _halves(largest.prefill) if held("prefill", rows, keys))
    # Eight tokens of a draft need more than 64 rows only with many heads per KV head. With a
    # quantised cache, such a tile costs the shorter drafts more than it saves.
    tallest = largest.packed[-1]
    if g.group <= 8 or g.quantized or not held("packed", tallest, keys, span):
        tallest = 64
    tallest = _first(rows for rows in _halves(tallest) if held("packed", rows, keys))
    lowest = max(tallest // 2, 16)
    packed = sorted({*(min(rows, tallest) for rows in largest.packed), min(lowest, 32)})
    low = held("prefill", prefill, keys, span) and held("packed", packed[0], keys, span)
    tall = held("packed", tallest, keys, span)
    spans = span if low else 1, span if tall else 1
    narrow = budget.chip.registers and 16 in (g.head_dim, g.rope_dim)
    options = largest.options + _WHOLE_ROWS * narrow
    return Tiling(largest.decode, tuple(packed), prefill, keys, *spans, options)


def _decode_heads(geometry: Geometry, registers: bool, packed: int, limit: int) -> int:
    """Heads in the decode tile, or 0 where no count suits and decode uses a packed tile."""
    counts = range(packed, max(limit, packed) + 1, packed) if packed == geometry.group else [packed]
    # At any other height, one of a core's two vector units would idle.
    if registers or upstream_triton():
        suitable = (heads for heads in counts if heads >= 16 and heads.bit_count() == 1)
    else:
        suitable = (heads for heads in counts if heads % 2 == 0)
    return max((heads for heads in suitable if geometry.q_heads % heads == 0), default=0)


def _has_many_latent_heads(g: Geometry) -> bool:
    usual = g.dtype.itemsize == 2 and g.rope_dim <= 64 and not g.mask.hides_early_keys
    return g.latent and g.group % 64 == 0 and g.head_dim > 256 and usual


def _halves(size: int) -> Iterable[int]:
    return (size >> shift for shift in range((size // 16).bit_length()))


def _first(sizes: Iterable[int]) -> int:
    return next(iter(sizes), 16)
