"""How the cores that are busy share the bandwidth of HBM and of the L2 cache."""

from collections.abc import Sequence

from ascend_attn_bench.estimate.device import Counted
from ascend_attn_bench.estimate.hardware import Hardware


def hbm_cycles(sizes: Sequence[float], chip: Hardware) -> list[float]:
    """For each core's bytes. Cores get even shares, until those with less to move have finished."""
    per_byte = chip.gigahertz / chip.hbm_gigabytes
    return [sum(min(own, size) for size in sizes) * per_byte for own in sizes]


def l2_cycles(core: Counted, chip: Hardware, writes: bool) -> float:
    """How long a core's reads, or its writes, would take with the whole of the L2 cache's rate."""
    rates = chip.l2.write_gigabytes if writes else chip.l2.read_gigabytes
    return sum(
        size * chip.gigahertz / rates[kind == "AIV"]
        for kind, unit in core
        for (_, written), size in unit.traffic.items()
        if written == writes
    )


def stretched(ends: Sequence[float], *limits: Sequence[float]) -> float:
    """When the last core ends, if all slow down alike while they ask too much of some limit.

    Left alone, each core would end at its entry of `ends`. Until then it asks evenly for its entry
    of each limit, which is in cycles of that limit's whole rate.
    """
    cycles = start = 0.0
    for end in sorted(ends):
        loads = (
            sum(asked / own for asked, own in zip(limit, ends, strict=True) if own > start)
            for limit in limits
        )
        cycles, start = cycles + (end - start) * max(1, *loads), end
    return cycles
