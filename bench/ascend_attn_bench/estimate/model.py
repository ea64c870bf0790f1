"""Runs a launch's scheduled program on a model of the chip."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ascend_attn.chips import Chip
from ascend_attn.launch import Launch
from ascend_attn_bench.estimate import cache, sharing
from ascend_attn_bench.estimate import hardware as hw
from ascend_attn_bench.estimate.device import Counted, Device, Timed
from ascend_attn_bench.estimate.sampling import FINE, coarse
from ascend_attn_bench.estimate.unit import Traffic
from ascend_attn_bench.simulator import instructions as pipes
from ascend_attn_bench.simulator.memory import NO_TENSOR

COARSE_STEPS = 300_000  # about how many instructions counting may spend on loops' tails
WHOLE_DMAS = 200_000  # up to which a launch can be counted with no sampling
CLOSE = 0.9  # of the largest load
FINE_STEPS = 150_000  # cores are timed until this many instructions have run
LONG_CORE = 500_000  # instructions, from which no second core is timed

_PIPES = {
    "AIC": {
        **{"cube": pipes.M, "cube load": pipes.MTE2, "cube L1 to L0": pipes.MTE1},
        **{"cube store": pipes.FIX, "cube scalar": pipes.S},
    },
    "AIV": {
        **{"vector": pipes.V, "vector load": pipes.MTE2, "vector store": pipes.MTE3},
        "vector scalar": pipes.S,
    },
}


@dataclass(frozen=True)
class Estimate:
    time_us: float  # estimated, launch included
    pipes: dict[str, float]  # estimated: microseconds that each is busy on the slowest core
    shared: dict[str, float]  # estimated: microseconds that HBM and the L2 cache are busy
    hbm_bytes: int  # estimated: the traffic that the L2 cache does not absorb
    # Counted. Tensors go by their parameters' names.
    bytes_read: dict[str, int]
    bytes_written: dict[str, int]
    core_bytes: list[int]  # read from the launch's tensors by each core
    dmas: int
    scalar_loads: int
    guessed: bool  # some branch or bound comes out of tensor arithmetic, and was taken to be 1


class _Hbm(NamedTuple):
    misses: Traffic  # the part of each tensor's traffic that goes to HBM
    bytes: list[float]  # of each core
    cycles: list[float]  # that each core needs to move them


def estimate(launch: Launch, chip: Chip) -> Estimate:
    """Tensors that decide control flow or addresses must be on the CPU. Others may be meta."""
    device, hardware = Device(launch, chip), hw.HARDWARE[chip.name]
    cores = _count(device, hardware.l2.size)
    units = [unit for core in cores for _, unit in core]
    traffic = [_sum(unit.traffic for _, unit in core) for core in cores]
    total = _sum(traffic)
    misses = cache.misses(units, total, device.sizes, hardware.l2.size)
    sizes = [sum(size * misses[key] for key, size in core.items()) for core in traffic]
    hbm = _Hbm(misses, sizes, sharing.hbm_cycles(sizes, hardware))
    loads = [_work(core) + cycles for core, cycles in zip(cores, hbm.cycles, strict=True)]
    slowest = _slowest(device, loads, hbm)
    last = max([_end(slowest), *hbm.cycles])
    ends = [last * load / max(*loads, 1) for load in loads]
    reads, writes = ([sharing.l2_cycles(c, hardware, w) for c in cores] for w in (False, True))
    cycles = sharing.stretched(ends, reads, writes) + hw.LAUNCH + hw.LAUNCH_PER_UNIT * len(units)
    shared = {"HBM": max(hbm.cycles, default=0), "L2 read": sum(reads), "L2 write": sum(writes)}
    per_us = 1000 * hardware.gigahertz

    def by_name(traffic: Traffic, written: bool) -> dict[str, int]:
        own = ((t, size) for (t, w), size in traffic.items() if w == written and t != NO_TENSOR)
        return {device.memory.names[tensor]: round(size) for tensor, size in own}

    return Estimate(
        time_us=cycles / per_us,
        pipes={name: busy / per_us for name, busy in _busy(slowest).items()},
        shared={name: busy / per_us for name, busy in shared.items()},
        hbm_bytes=round(sum(hbm.bytes)),
        bytes_read=by_name(total, written=False),
        bytes_written=by_name(total, written=True),
        core_bytes=[sum(by_name(core, written=False).values()) for core in traffic],
        dmas=round(sum(unit.dmas for unit in units)),
        scalar_loads=round(sum(unit.scalar_loads for unit in units)),
        guessed=device.translation.guessed,
    )


def copy_time_us(size: int, chip: Chip) -> float:
    """The least that a PyTorch operator takes: a launch, and its bytes at the full bandwidth."""
    hardware = hw.HARDWARE[chip.name]
    return (hw.LAUNCH / hardware.gigahertz + size / hardware.hbm_gigabytes) / 1000


def _count(device: Device, capacity: int) -> list[Counted]:
    """Count every core's work. The fewer loops there are, the more of each one's end is run."""
    trial = sum(unit.steps for _, unit in device.count(0, coarse(1))) * device.blocks
    detail = coarse(min(max(COARSE_STEPS // (trial + 1), 1), 8))
    if device.by_hand and trial < COARSE_STEPS:  # its inner loops are short
        detail = {}
    cores = [device.count(block, detail) for block in range(device.blocks)]
    units = [unit for core in cores for _, unit in core]
    if detail and sum(unit.dmas for unit in units) < WHOLE_DMAS:
        # A sample stretches the time between neighbouring iterations, which would look like an
        # eviction. So where the cache's size seems to matter, every iteration is counted.
        touched = units, _sum(unit.traffic for unit in units), device.sizes
        if cache.misses(*touched, capacity) != cache.misses(*touched, sys.maxsize):
            return [device.count(block, {}) for block in range(device.blocks)]
    return cores


def _slowest(device: Device, loads: list[float], hbm: _Hbm) -> Timed:
    """Time the cores with the most to do. A load leaves waiting out, so any of them may be last."""
    ranked = sorted(range(len(loads)), key=lambda block: -loads[block])
    close = [block for block in ranked if loads[block] >= CLOSE * max(loads)]
    from_both_ends = itertools.chain(*zip(close, reversed(close), strict=True))
    timed: list[Timed] = []
    for block in dict.fromkeys([*from_both_ends, *ranked]):
        per_byte = hbm.cycles[block] / max(hbm.bytes[block], 1)
        rates = {key: per_byte * part for key, part in hbm.misses.items()}
        timed.append(device.time(block, {} if device.by_hand else FINE, rates))
        steps = sum(unit.steps for core in timed for _, unit in core)
        enough = len(timed) > 1 and (steps > FINE_STEPS or device.translation.computes)
        if enough or steps > LONG_CORE:
            break
    return max(timed, key=_end, default=[])


def _work(core: Counted) -> float:
    return max(unit.work for _, unit in core)


def _end(core: Timed) -> float:
    return max((unit.end for _, unit in core), default=0)


def _sum(parts: Iterable[Traffic]) -> Traffic:
    total: Traffic = defaultdict(float)
    for part in parts:
        for key, size in part.items():
            total[key] += size
    return {key: size for key, size in total.items() if size}


def _busy(core: Timed) -> dict[str, float]:
    busy: dict[str, float] = {}
    for kind, unit in core:
        for name, pipe in _PIPES[kind].items():
            busy[name] = max(busy.get(name, 0), unit.busy[pipe])
    return busy
