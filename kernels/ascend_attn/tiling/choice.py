"""Which variant of a kernel this process uses: the fastest that the self-check has not ruled out.

Attention tries the pipelined schedule and then the automatic one, each with the user's tuned tiles
first. The last variants of every kernel are the built-in ones under ever more cautious budgets.
"""

import os
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from ascend_attn.chips import Chip
from ascend_attn.layers.geometry import Geometry
from ascend_attn.runtime import upstream_triton
from ascend_attn.tiling import automatic, pipelined, tuned
from ascend_attn.tiling.budget import SAFEST, Budget
from ascend_attn.tiling.tiling import SCHEDULES, Schedule, Tiling

VARIABLE = "ASCEND_ATTN_SCHEDULE"

# By subject: a Geometry for attention and its planner, and `subject_of` for another operation.
_ruled_out: Counter[Hashable] = Counter()


class Variant(NamedTuple):
    tiling: Tiling
    budget: Budget


def schedule_for(chip: Chip) -> Schedule:
    """The one that attention tries first."""
    wanted = os.environ.get(VARIABLE, "").strip().lower()
    if wanted not in ("", *SCHEDULES):
        raise ValueError(f"{VARIABLE} must be {' or '.join(SCHEDULES)}, got {wanted!r}")
    possible = not (chip.registers or upstream_triton())
    if wanted == "pipelined" and not possible:
        raise ValueError(f"the pipelined schedule is for 910B and A3 alone: unset {VARIABLE}")
    return "pipelined" if possible and wanted != "automatic" else "automatic"


def variant_for(geometry: Geometry, chip: Chip) -> Variant:
    variants = _variants(geometry, chip)
    return variants[min(_ruled_out[geometry], len(variants) - 1)]


def is_tuned(geometry: Geometry, chip: Chip) -> bool:
    """Whether the variant in use has the user's own tiles."""
    tiling = variant_for(geometry, chip).tiling
    return tuned.in_use().get(tuned.key(chip.name, geometry, tiling.schedule)) == tiling


def subject_of(operation: str, heads: int, v_head_dim: int) -> Hashable:
    return operation, heads, v_head_dim


def budget_for(subject: Hashable, chip: Chip) -> Budget:
    return Budget(chip, _ruled_out[subject])


def rule_out(subject: Hashable, chip: Chip) -> bool:
    """Go on to the next safer variant. False if there is none."""
    count = len(_variants(subject, chip)) if isinstance(subject, Geometry) else SAFEST + 1
    safer = _ruled_out[subject] + 1 < count
    _ruled_out[subject] += safer
    return safer


def _variants(geometry: Geometry, chip: Chip) -> list[Variant]:
    budgets, table = [Budget(chip, caution) for caution in range(SAFEST + 1)], tuned.in_use()
    own = {each: table.get(tuned.key(chip.name, geometry, each)) for each in SCHEDULES}
    first = [own["automatic"]]
    if schedule_for(chip) == "pipelined":
        first[:0] = own["pipelined"], pipelined.built_in(geometry)
    return [
        *(Variant(tiling, budgets[0]) for tiling in first if tiling),
        *(Variant(automatic.built_in(geometry, budget), budget) for budget in budgets),
    ]
