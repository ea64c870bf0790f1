"""The tilings that `ascend-attn tune` tries."""

from collections.abc import Iterator
from dataclasses import replace

from ascend_attn.chips import Chip
from ascend_attn.layers.geometry import Geometry
from ascend_attn.tiling import automatic, pipelined
from ascend_attn.tiling.automatic import ONE_PASS, ONE_SLOT, TWO_PASSES, may_span
from ascend_attn.tiling.budget import Budget
from ascend_attn.tiling.tiling import Schedule, Tiling


def candidates(geometry: Geometry, chip: Chip, schedule: Schedule) -> list[Tiling]:
    """The built-in tiling first, then each single change to it."""
    if schedule == "pipelined":
        base = pipelined.built_in(geometry)
        own = _for_pipelined(base)
    else:
        base = automatic.built_in(geometry, Budget(chip))
        own = _for_automatic(base, geometry, chip)
    return list(dict.fromkeys([base, *own, *_sizes(base, geometry)]))


def _for_pipelined(base: Tiling) -> Iterator[Tiling]:
    yield replace(base, span=max(base.span // 2, 1))
    yield replace(base, options=tuple(each for each in base.options if each[0] != "unit_flag"))


def _for_automatic(base: Tiling, geometry: Geometry, chip: Chip) -> Iterator[Tiling]:
    if may_span(geometry, chip):
        yield from (replace(base, span=span) for span in (1, 2, 4))
        if not geometry.batch_invariant:
            yield from (replace(base, tall_span=span) for span in (1, 2))
    options = ((), ONE_SLOT) if chip.registers else (ONE_PASS, TWO_PASSES)
    yield from (replace(base, options=each) for each in options)


def _sizes(base: Tiling, geometry: Geometry) -> Iterator[Tiling]:
    if geometry.page_size % (2 * base.keys) == 0:
        yield replace(base, keys=2 * base.keys)
    if base.keys >= 32:
        yield replace(base, keys=base.keys // 2)
    heights = [rows for rows in (base.prefill // 2, 2 * base.prefill) if 16 <= rows <= 256]
    if geometry.batch_invariant:
        yield from (replace(base, packed=(rows,), prefill=rows) for rows in heights)
        return
    yield from (replace(base, prefill=rows) for rows in heights)
    yield from (replace(base, decode=heads) for heads in (16, 32))
    yield from (replace(base, packed=rows) for rows in ((16, 32), (16, 64), (32, 64), (32, 128)))
