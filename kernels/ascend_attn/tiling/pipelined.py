"""The tiles of the pipelined schedule, and the on-chip memory that they need."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence

import torch

from ascend_attn.device.attend.pipelined.ring import Ring
from ascend_attn.layers.geometry import Geometry
from ascend_attn.tiling.budget import CUBE_BUFFER, Budget, largest_divisor
from ascend_attn.tiling.tiling import Form, Kind, Tile, Tiling

BY_HAND = {"disable_auto_inject_block_sync": True}  # whatever a tuned tiling's options are
OPTIONS = (
    ("enable_ubuf_saving", True),
    ("unit_flag", True),  # the cube stores one product while it works on the next
)
SLOT_BYTES = 896 << 10  # of the ring, at most
_STRIP = 8192  # the most scores that a vector unit takes at once
_LONGEST_ROUND = 2048  # keys, which the mask counts in float16
_SMALL_LOAD = 16 << 10  # bytes: two such loads at once do not cover the latency of memory
_ACCUMULATED = 16384  # results in the cube at once: half of L0C
_TALL = 64  # rows from which the softmax can set the pace, so that masks are worth avoiding
_LOW = 16  # rows up to which a packed tile is paired: taller pairs slow long contexts down
_STAGING = 1.3  # the time of a short packed tile, over that of a prefill tile as tall
# Further buffers of a strip's size, for the mask and by field of `Scoring`
_FURTHER = {
    "scale": 0,
    "sinks": 0,
    "mask": 1.5,
    "softcap": 1,
    "inverse_softcap": 3,
    "alibi_slopes": 1,
    "request_slopes": 1,
    "key_bounds": 0,
    "score_mod": 1,
    "mask_mod": 2,
    "tensors": 3,
}


@functools.lru_cache(maxsize=256)  # a call with no plan asks each time
def built_in(g: Geometry) -> Tiling:
    widest = max(g.head_dim, g.v_head_dim) * g.dtype.itemsize
    keys = math.gcd(g.page_size, 128 if widest <= 512 else 64 if widest <= 1024 else 32)
    rows = 128 if widest <= 512 and g.v_head_dim <= 256 else 64 if widest <= 1024 else 32
    if g.quantized and g.head_dim > 128:  # scaling the queries takes room
        rows //= 2
    if g.v_head_dim % 16:  # such values are not cut into parts
        rows = min(rows, _power_of_two(_ACCUMULATED // g.v_head_dim))
    span = min(1024 // keys, 32)
    if g.batch_invariant:
        span = 1 if g.mask.hides_early_keys else max(span // 4, 1)
        return Tiling(0, (32,), 32, keys, span, options=OPTIONS, schedule="pipelined")
    # Tiles for 4 and for 8 draft tokens, and for 2 where they have many rows
    drafts = max(16, min(1 << (4 * g.group - 1).bit_length(), 32))
    tallest = rows if widest <= 256 else min(rows, 64)  # staging wide queries takes room
    heights = tuple(sorted({min(height, tallest) for height in (drafts, 2 * drafts, rows)}))
    return Tiling(min(rows, 64), heights, rows, keys, span, options=OPTIONS, schedule="pipelined")


def tiles_of(g: Geometry, tiling: Tiling) -> Iterator[Tile]:
    """The lowest tiles, whose pace the loads set, get what the cube's buffer has to spare."""
    tiles = [_tile(g, tiling, *shape) for shape in _shapes(g, tiling)]
    spare = CUBE_BUFFER - max(sum(_cube_bytes(g, tile)) for tile in tiles)
    if tiles[-1].cube_masks:  # whatever the head size, the compiler then takes half for that tile
        spare = min(spare, CUBE_BUFFER // 2)
    for tile in tiles:
        spare -= _cube_bytes(g, tile)[1]
        yield tile._replace(apart=spare >= 0)


def _shapes(g: Geometry, tiling: Tiling) -> Iterator[tuple[Kind, int, int]]:
    """Tokens and heads. Each has an even number of rows, and a packed one of tokens too."""
    if heads := _decode_heads(g, tiling.decode):
        yield "decode", 1, heads
    heads = largest_divisor(g.group, tiling.packed[-1] // 2)
    counts = sorted({_power_of_two(rows // heads) for rows in tiling.packed} - {0, 1})
    for tokens in counts:
        # A low tile takes two KV heads, for half the rounds. The tallest takes shared prefixes.
        paired = tokens == counts[0] != counts[-1] and heads == g.group and g.kv_heads % 2 == 0
        yield "packed", tokens, heads * (2 if paired and tokens * heads <= _LOW else 1)
    yield "prefill", tiling.prefill, 1


def _cube_bytes(g: Geometry, tile: Tile) -> tuple[int, int]:
    """For the operands of the first product, and of the second."""
    rows, size = -(-tile.rows // tile.kv_heads // 16) * 16, tile.buffers * g.dtype.itemsize
    first = (rows + tile.keys) * (g.head_dim + g.rope_dim)
    return size * first, size * tile.keys * (rows + g.v_head_dim // tile.value_parts)


def prefill_from(tiles: Sequence[Tile]) -> int:
    """The fewest queries for which prefill tiles, which need no staging, beat packed ones."""
    *lower, packed, prefill = tiles
    affordable = int(packed.heads / _STAGING) * packed.tokens
    return min(max(affordable, *(tile.tokens for tile in lower), 1) + 1, prefill.tokens)


def ring_sizes(g: Geometry, tiles: Collection[Tile]) -> Ring:
    rows = max(tile.rows for tile in tiles)
    scores = max(tile.rows * tile.span * tile.keys for tile in tiles)
    cast = g.quantized * max(tile.kv_heads * tile.span * tile.keys for tile in tiles)
    queries = rows * (g.head_dim + g.rope_dim)
    return Ring(
        scores, rows * g.v_head_dim, scores, queries, cast * g.head_dim, cast * g.v_head_dim
    )


def with_forms(g: Geometry, tile: Tile, budget: Budget, scoring: Collection[str]) -> Tile:
    """With strips that leave room for these fields of `Scoring`."""
    if {"softcap", "score_mod", "mask_mod"} & set(scoring):  # each needs the vector units' mask
        tile = tile._replace(cube_masks=False)
    half, page = tile.rows // 2, max(128 // tile.keys, 1)
    # In the compiler's memory plans, narrower results leave no more room.
    results = 4 * half * max(g.v_head_dim, 128)
    room = 0.9 * budget.vector_bytes - (1 + tile.loads_early) * results

    def fitted(steps: int, masked: bool) -> Form:
        names = {*scoring, "mask"}
        if not masked:
            names -= {"mask", "mask_mod"} | (set() if "score_mod" in names else {"tensors"})
        copies = 2.75 + sum(_FURTHER.get(name, max(_FURTHER.values())) for name in names)
        elements = min(room / (4 * copies), _STRIP)
        heights = [*(rows for rows in range(8, half, 8) if half % rows == 0), half]
        steps = max(min(steps, tile.span, int(elements) // (heights[0] * tile.keys)), 1)
        held = [rows for rows in heights if rows * steps * tile.keys <= elements]
        return Form(steps, masked, max(held, default=heights[0]))

    unmasked: tuple[int, ...] = ()
    if g.batch_invariant:
        masked: tuple[int, ...] = (tile.span,)
    elif tile.rows < _TALL - 8:
        masked = page, max(_STRIP // (half * tile.keys), 1)
    elif "mask_mod" in scoring and "key_bounds" not in scoring:  # no key is sure to be seen
        masked = page, 8 * page
    elif tile.cube_masks:
        masked = (page,)
        unmasked = tuple(page * n for n in range(2, 9))
    else:
        masked = page, 2 * page
        widths = range(2, 9, 1 if "key_bounds" in scoring else 2)  # for fewer masked steps
        unmasked = tuple(page * n for n in (widths if tile.kind == "prefill" else (4, 8)))
    forms = sorted({fitted(steps, True) for steps in masked}, reverse=True)
    forms += sorted({fitted(steps, False) for steps in unmasked})
    return tile._replace(forms=tuple(forms))


def _power_of_two(limit: int) -> int:
    return 1 << limit.bit_length() >> 1


def _decode_heads(g: Geometry, limit: int) -> int:
    """Those of several KV heads, for fewer rounds, or 0 where no even count suits."""
    most = max(1024 // (g.head_dim + g.v_head_dim), 4 // g.group, 2)
    counts = [n * g.group for n in range(1, most + 1)] + [largest_divisor(g.group, limit)]
    # With one row to a vector unit, the compiler would hand its numbers to the cube with no flag.
    return max((n for n in counts if n in range(4, limit + 1, 2) and g.q_heads % n == 0), default=0)


def _tile(g: Geometry, tiling: Tiling, kind: Kind, tokens: int, heads: int) -> Tile:
    rows, kv_heads = tokens * heads, max(heads // g.group, 1)
    loaded = tiling.keys * max(g.head_dim, g.v_head_dim) * g.dtype.itemsize
    tile = Tile(
        kind,
        rows,
        tiling.keys,
        max(min(tiling.span, _LONGEST_ROUND // tiling.keys) // kv_heads, 1),
        tokens=tokens,
        heads=heads,
        kv_heads=kv_heads,
        tall=kind == "prefill" or (kind == "packed" and rows > _TALL),
        cube_masks=kind == "prefill" and rows >= _TALL and _cube_can_mask(g),
        staged=kind == "packed" or g.quantized,
        value_parts=_value_parts(g.v_head_dim, rows // kv_heads),
        loads_early=rows * g.v_head_dim * (1 + g.quantized) <= _ACCUMULATED,
        buffers=4 if rows // kv_heads <= 32 and loaded <= _SMALL_LOAD and not g.latent else 2,
    )
    while tile.span > 1 and slot_bytes(g, ring_sizes(g, [tile])) > SLOT_BYTES:
        tile = tile._replace(span=tile.span - 1)
    return tile


def _cube_can_mask(g: Geometry) -> bool:
    """It needs time to spare, and a type with huge numbers: it works in float16 on int8 keys."""
    spare = (g.head_dim + g.rope_dim + g.v_head_dim) * g.dtype.itemsize <= 640
    huge = g.dtype != torch.float16 and not g.quantized
    plain = g.mask.causal and g.mask.key_bounds is None
    return plain and spare and huge and not (g.latent or g.batch_invariant)


def _value_parts(dim: int, rows: int) -> int:
    """The fewest whose results fit the cube."""
    fitting = [n for n in range(1, dim + 1) if dim % n == 0 and rows * dim <= n * _ACCUMULATED]
    return next((n for n in fitting if dim % (16 * n) == 0), fitting[0])


def slot_bytes(g: Geometry, sizes: Ring) -> int:
    return 4 * sum(sizes[:2]) + g.dtype.itemsize * sum(sizes[2:])
