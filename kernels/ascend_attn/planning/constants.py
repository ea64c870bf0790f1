"""The compile-time description of a layer that its planner, attention and join share."""

import functools
from dataclasses import replace
from typing import NamedTuple

from ascend_attn.device.attend.pipelined.ring import Ring
from ascend_attn.layers.geometry import Geometry
from ascend_attn.layers.mask import Mask
from ascend_attn.mods import Mods
from ascend_attn.runtime import upstream_triton
from ascend_attn.tiling import automatic, pipelined
from ascend_attn.tiling.budget import Budget
from ascend_attn.tiling.tiling import Tile, Tiling

_SHORT_TASK = 4  # steps of a tall tile: cutting so few costs more than it saves
_JOINED_AT_ONCE = 12_288  # numbers


class Constants(NamedTuple):
    q_heads: int
    group: int  # query heads per KV head
    packed_heads: int  # of a packed tile: the group, or a divisor of it that fits
    head_dim: int
    v_head_dim: int
    rope_dim: int
    latent: bool
    page_size: int
    keys: int  # in a key tile
    mask: Mask
    mods: Mods
    masks_every_step: bool  # in the automatic schedule
    cores: int
    tiles: tuple[Tile, ...]  # the decode tile if any, packed tiles by height, the prefill tile
    prefill_from: int  # a sequence with so many queries takes prefill tiles
    portion_rows: int  # of the workspace, for all cut pieces. The tasks' own rows follow.
    join_heads: int  # that the join takes at once: a divisor of packed_heads
    joins_rows: bool  # whether it can take one row of every core's piece at once
    zeroed_heads: int  # of a padding token that it clears at once
    registers: bool  # as in `Chip`
    gathers: bool  # whether packed tiles can gather their queries, as shared prefixes need
    upstream: bool  # compiled by upstream Triton, for a GPU
    ring: Ring | None  # the sizes of a slot's parts, in the pipelined schedule
    scaled_rows: bool  # each row of queries has a scale of its own, and the cube works in float16

    @property
    def cache_key(self) -> str:
        """By which Triton finds a binary on disk. It changes with the text of a user's function."""
        return repr((self, [function.cache_key for function in self.mods if function]))

    @property
    def pipelined(self) -> bool:
        return self.ring is not None

    @property
    def masks_early_keys(self) -> bool:
        """Whether rows have a first key to compare with. A `mask_mod` stands in for its bounds."""
        mask = replace(self.mask, key_bounds=None) if self.mods.mask_mod else self.mask
        return mask.hides_early_keys

    @property
    def paged(self) -> bool:
        return self.page_size > 0

    @property
    def prefix_shape(self) -> int:
        """The index in `tiles` of the tallest packed tile, which takes shared prefixes."""
        return len(self.tiles) - 2

    @property
    def prefill_shape(self) -> int:
        return len(self.tiles) - 1


@functools.lru_cache(maxsize=256)
def make_constants(geometry: Geometry, tiling: Tiling, budget: Budget) -> Constants:
    tiling.check_for(geometry)
    g, chip = geometry, budget.chip
    by_hand = tiling.schedule == "pipelined"
    gathers = not g.ragged or upstream_triton()
    tiles: list[Tile] = []
    for tile in pipelined.tiles_of(g, tiling) if by_hand else automatic.tiles_of(g, tiling, chip):
        placed = tile._replace(
            blocks=g.q_heads // tile.heads,
            uncut_steps=2**31 - 1 if g.batch_invariant else _SHORT_TASK * tile.tall,
            # A store from a run-time row of unaligned length would need a scalar copy first.
            slides=tile.kind == "prefill" and gathers,
            joined=_joined_tokens(g, tile, budget),
            portion_row=2 * chip.cores * sum(each.rows for each in tiles),
        )
        tiles.append(placed)
    may_share = g.paged and gathers and not (g.mask.hides_early_keys or g.batch_invariant)
    tiles[-2] = tiles[-2]._replace(shares=may_share and tiles[-2].tokens > 1)
    packed = tiles[-2].heads
    roomy = budget.caution == 0 and chip.cores * g.v_head_dim <= _JOINED_AT_ONCE
    return Constants(
        q_heads=g.q_heads,
        group=g.group,
        packed_heads=packed,
        head_dim=g.head_dim,
        v_head_dim=g.v_head_dim,
        rope_dim=g.rope_dim,
        latent=g.latent,
        page_size=g.page_size,
        keys=tiling.keys,
        mask=g.mask,
        mods=Mods(key_bounds=g.mask.key_bounds),
        masks_every_step=g.batch_invariant,
        cores=chip.cores,
        tiles=tuple(tiles),
        prefill_from=pipelined.prefill_from(tiles) if by_hand else 3 * tiling.prefill // 4,
        portion_rows=2 * chip.cores * sum(each.rows for each in tiles),
        join_heads=budget.result_rows(packed, g.v_head_dim),
        joins_rows=roomy and not upstream_triton(),
        zeroed_heads=budget.result_rows(g.q_heads, g.v_head_dim),
        registers=chip.registers,
        gathers=gathers,
        upstream=upstream_triton(),
        ring=pipelined.ring_sizes(g, tiles) if by_hand else None,
        scaled_rows=g.quantized and g.dtype.itemsize == 2,
    )


@functools.lru_cache(maxsize=256)
def fit_constants(
    const: Constants, geometry: Geometry, budget: Budget, scoring: tuple[str, ...], mods: Mods
) -> Constants:
    """With a call's functions, and tiles that leave room for them and these fields of `Scoring`."""
    scoring += tuple(name for name, function in mods._asdict().items() if function)
    if not (mods.score_mod or mods.mask_mod):  # bounds read few numbers
        scoring = tuple(name for name in scoring if name != "tensors")
    if const.pipelined:
        tiles = (pipelined.with_forms(geometry, tile, budget, scoring) for tile in const.tiles)
    else:
        tiles = (budget.fitted(geometry, tile, scoring) for tile in const.tiles)
    # A5's compiler crashes on a load of the user's under the `if` that skips the mask.
    every = const.masks_every_step or (const.registers and {"mask_mod", "tensors"} <= {*scoring})
    return const._replace(tiles=tuple(tiles), mods=mods, masks_every_step=every)


def _joined_tokens(g: Geometry, tile: Tile, budget: Budget) -> int:
    tokens = budget.result_rows(tile.tokens, tile.heads * g.v_head_dim)
    return tokens if tile.kind == "prefill" or (tile.tall and tokens > 1) else 0
