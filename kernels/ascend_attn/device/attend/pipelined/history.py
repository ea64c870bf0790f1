"""Numbers for each row that a vector unit keeps from one stage of a round to a later one.

They stay on chip, in a block [KEPT + 1, rows] that is written in place. Its last line is constant.
"""

import triton
import triton.language as tl

from ascend_attn.device import units

KEPT = tl.constexpr(4)  # more than LAG


@triton.jit
def new_history(rows: tl.constexpr, value: tl.constexpr) -> tl.tensor:
    return tl.full([KEPT + 1, rows], value, tl.float32)


@triton.jit
def line_of(turn: tl.tensor) -> tl.tensor:
    return turn & (KEPT - 1)


@triton.jit
def in_strips(history: tl.tensor, rows: tl.constexpr) -> tl.tensor:
    """With a line for each strip of so many rows. A slice of a line would pad the scores."""
    return history.reshape(history.numel // rows, rows)


@triton.jit
def recall(history: tl.tensor, line: tl.tensor) -> tl.tensor:
    return units.slice_rows(history, line, 1).reshape(history.shape[1])


@triton.jit
def note(history: tl.tensor, line: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    return units.replace_rows(history, line, numbers.reshape(1, history.shape[1]))
