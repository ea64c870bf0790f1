"""Tells which part of a launch's traffic the L2 cache cannot keep from HBM.

The cache starts empty, takes in what is read or written, and evicts what was used least recently.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ascend_attn_bench.estimate.tally import Tally
from ascend_attn_bench.estimate.unit import Traffic
from ascend_attn_bench.simulator.memory import NO_TENSOR


class _Repeats(NamedTuple):
    """The accesses that start where an earlier one did, on any core."""

    gaps: np.ndarray  # since then, as shares of the launch
    sizes: np.ndarray  # bytes that both touch
    weighted: np.ndarray  # likewise, with the iterations that they stand for


def misses(
    units: Sequence[Tally], total: Traffic, sizes: Mapping[int, int], capacity: int
) -> Traffic:
    """The share of each entry of `total` that goes to or from HBM. `sizes` are the tensors'."""
    logs = [unit.accesses() for unit in units]
    repeats = {key: _repeats([log[key] for log in logs if key in log]) for key in total}
    # At most this much is touched: an access that was not simulated counts as a new one.
    touched = {key: min(total[key] - repeats[key].sizes.sum(), sizes[key[0]]) for key in total}
    scratch = {
        tensor: min(total[tensor, True] - each.weighted.sum(), sizes[tensor])
        for (tensor, writes), each in repeats.items()
        if writes and ((tensor, False) in total or tensor == NO_TENSOR)
    }
    room = capacity - sum(scratch.values())
    spilt = max(-room, 0) / max(capacity - room, 1)
    others = [key for key in total if key[0] not in scratch]
    stay = _stay([repeats[key] for key in others], sum(touched[key] for key in others), room)

    def to_hbm(tensor: int, writes: bool) -> float:
        key = tensor, writes
        if tensor in scratch:
            first, evicted = max(touched[key] - total[tensor, True], 0), spilt
        else:
            gaps, _, weighted = repeats[key]
            first, evicted = touched[key], weighted[gaps > stay].sum() / max(weighted.sum(), 1)
        return first + (total[key] - first) * evicted

    return {key: float(to_hbm(*key) / total[key]) for key in total}


def _repeats(logs: list[np.ndarray]) -> _Repeats:
    rows = np.concatenate(logs)
    starts, times, sizes, weights = rows[np.lexsort((rows[:, 1], rows[:, 0]))].T
    again = starts[1:] == starts[:-1]

    def common(amounts: np.ndarray) -> np.ndarray:
        return np.minimum(amounts[1:], amounts[:-1])[again]

    gaps = np.diff(times)[again] / max(times.max(), 1)
    return _Repeats(gaps, common(sizes), common(sizes * weights))


def _stay(repeats: list[_Repeats], touched: float, room: float) -> float:
    """The longest gap after which bytes are still in the cache.

    If unused bytes stay for a time t, the cache holds what was touched in the last t. On average
    that is the sum of bytes x min(gap, t) over all accesses: Denning's working set.
    """
    if touched <= room:
        return 1
    gaps, _, sizes = np.concatenate([np.empty((3, 0)), *repeats], axis=1)
    order = np.argsort(gaps)
    gaps, sizes = gaps[order], sizes[order]
    held = (sizes * gaps).cumsum() + (touched + sizes.sum() - sizes.cumsum()) * gaps
    return gaps[held <= room].max(initial=-1)
