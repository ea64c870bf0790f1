"""The ring in global memory through which a core's units pass tiles, and the flags that guard it.

Each core has LAG slots. Before one is written again, its writer has had a flag that its last reader
set after reading it, so no flag is needed to free one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LAG, LEAD = tl.constexpr(3), tl.constexpr(2)  # in turns
STAGED, MULTIPLIED, WEIGHED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Ring(NamedTuple):
    """Each part is [slots, size], or None. `Constants.ring` is a Ring of those sizes."""

    scores: Any  # float32 [rows, span x keys]
    results: Any  # float32 [rows, v_head_dim]
    weights: Any  # like the scores. This and the rest have the type that the cube multiplies.
    queries: Any  # [rows, head_dim], then [rows, rope_dim]
    cast_k: Any  # [span, kv_heads, keys, head_dim], for a quantised cache alone
    cast_v: Any  # likewise


def slot_count(cores: int) -> int:
    return cores * LAG.value + 1


@triton.jit
def slot_at(part: tl.tensor, size: tl.constexpr, turn: tl.tensor) -> tl.tensor:
    """The slot of a turn, which is negative while the pipeline fills."""
    return part + _slot(turn) * size


@triton.jit
def slot_if(part: tl.tensor, size: tl.constexpr, turn: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Unless `live`, the one spare slot, which nothing writes."""
    return part + tl.where(live, _slot(turn), tl.num_programs(0) * LAG) * size


@triton.jit
def _slot(turn: tl.tensor) -> tl.tensor:
    return tl.program_id(0) * LAG + (turn + 2 * LAG) % LAG


@triton.jit
def block(
    first: tl.tensor, stride: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr
) -> tl.tensor:
    return first + tl.arange(0, rows)[:, None] * stride + tl.arange(0, columns)[None, :]
