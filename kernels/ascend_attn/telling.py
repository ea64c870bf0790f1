"""Batches that take every branch of a layer's kernels, for the self-check and for `check`."""

import bisect
import itertools
from collections.abc import Iterator

from ascend_attn.chips import Chip
from ascend_attn.layers.geometry import Geometry
from ascend_attn.planning.constants import make_constants
from ascend_attn.planning.plan import FEW_ROWS
from ascend_attn.samples import Request
from ascend_attn.tiling import choice

_FARTHEST_EDGE = 1 << 15  # of a window or a chunk that the batch reaches


def telling_batch(geometry: Geometry, chip: Chip) -> list[Request]:
    """A small batch with every tile height, a cut task, a shared prefix, a mask's edge, padding."""
    tiling, sees = choice.variant_for(geometry, chip).tiling, geometry.mask.sees
    keys, page = tiling.keys, geometry.page_size
    # For each packed tile, one token more than the next lower one holds.
    drafts = (max(2, lower // geometry.group + 1) for lower in (0, *tiling.packed[:-1]))
    prefix = (0,) * -(-5 * keys // page) if page else ()
    edge = bisect.bisect(range(_FARTHEST_EDGE), False, key=lambda position: not sees(position, 0))
    batch = [
        Request(1, 2 * keys + 1),
        *(Request(tokens, keys + tokens) for tokens in drafts),
        *(Request(1, len(prefix) * page + suffix, prefix) for suffix in (1, 2, 9, 15)),
        *[Request(0, 0)] * FEW_ROWS,  # so that the planner counts in a launch of its own
        Request(tiling.prefill + 3, max(4 * keys, tiling.prefill) + 9),
        *([Request(3, edge + 2)] if 4 * keys < edge < _FARTHEST_EDGE else []),
        Request(1, 0),
    ]
    return _on_shard(batch, geometry)


def long_batches(geometry: Geometry, chip: Chip) -> Iterator[list[Request]]:
    """One request that is cut over all cores, and then enough of them for rounds of every width."""
    tiling, budget = choice.variant_for(geometry, chip)
    const = make_constants(geometry, tiling, budget)
    yield _on_shard([Request(1, chip.cores * tiling.keys)], geometry)
    batch = []
    for tile in const.tiles if const.pipelined else ():
        tokens = tile.tokens if tile.kind == "prefill" else min(tile.tokens, const.prefill_from - 1)
        eighth, steps = max(tile.span // 8, 1), 0
        lengths = itertools.cycle([n for n in (9, 7, 5, 3) if n * eighth <= tile.span + 2 * eighth])
        while steps * tile.blocks < chip.cores * (tile.span + 2 * eighth):
            steps += (length := next(lengths) * eighth)
            batch.append(Request(tokens, (length - 1) * tile.keys + tokens))
    if batch:
        yield _on_shard(batch, geometry)


def _on_shard(batch: list[Request], geometry: Geometry) -> list[Request]:
    """With sequences so long that this rank holds as many keys."""
    position = geometry.mask.shard.position
    return [r._replace(kv_len=position(r.kv_len - 1) + 1) if r.live else r for r in batch]
