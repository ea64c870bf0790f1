"""In causal prefill, the cube masks the diagonal: it adds a huge negative number to hidden scores.

That takes it one more product, but spares the vector units a round of their own for those steps.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ascend_attn.device.attend.call import Call
from ascend_attn.device.attend.keys import whole_steps
from ascend_attn.device.attend.pipelined.ring import block
from ascend_attn.device.blocks import clamp
from ascend_attn.device.plan.records import Task, tile_origin

_HIDDEN = -(2.0**120)  # finite, since the product multiplies it by zeros
_LEAST_SCALE = tl.constexpr(2.0**-60)  # that leaves it huge


class Diagonal(NamedTuple):
    hidden: Any  # [rows, keys + rows + keys]: _HIDDEN where the column is past keys + the row
    identity: Any  # [keys, keys]


def new_diagonal(rows: int, keys: int, dtype: torch.dtype, device: torch.device) -> Diagonal:
    hidden = torch.full((rows, rows + 2 * keys), _HIDDEN, dtype=dtype, device=device)
    return Diagonal(hidden.triu(keys + 1), torch.eye(keys, dtype=dtype, device=device))


@triton.jit
def diagonal_end(call: Call, task: Task, full_to: tl.tensor, const: tl.constexpr) -> tl.tensor:
    """The cube masks the steps from `full_to` up to this one: those that have all their keys."""
    whole = whole_steps(call.keys, task, task.keys - 1, const)
    # A row before the first key must see nothing at all, and a tiny scale would undo the mask.
    possible = (task.position >= 0) & (call.scoring.scale > _LEAST_SCALE)
    return tl.where(possible, whole, full_to)


@triton.jit
def add_diagonal(
    scores: tl.tensor, call: Call, task: Task, start: tl.tensor,
    tile: tl.constexpr, const: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For the key tile at `start`."""
    width: tl.constexpr = tile.rows + 2 * const.keys
    first = task.position + tile_origin(task, call.output.tokens, tile) - task.token
    column = clamp(const.keys + start - first, 0, tile.rows + const.keys)
    hidden = tl.load(block(call.diagonal.hidden + column, width, tile.rows, const.keys))
    identity = tl.load(block(call.diagonal.identity, const.keys, const.keys, const.keys))
    return tl.dot(hidden, identity, scores, input_precision="ieee")
