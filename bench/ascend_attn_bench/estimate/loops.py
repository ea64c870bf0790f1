"""Tells how each loop of a scheduled program may be sampled."""

from typing import NamedTuple

from ascend_attn_bench.compiler.program import Op
from ascend_attn_bench.estimate.sampling import Loop
from ascend_attn_bench.simulator.instructions import PARTNERS, reach_of

_LOOPS = ("scf.for", "scf.while")


class Stages(NamedTuple):
    """A5's dynamic pipeline: one `while`, in which each stage counts through the same range."""

    start: str
    bound: str
    step: str
    increments: dict[Op, Op]  # of the counter, for the `if` of each stage


def coupled(op: Op) -> bool:
    """Whether cube and vector units run this together, and so must sample it alike."""
    return PARTNERS in map(reach_of, op.walk())


def kind_of(loop: Op, constants: set[str]) -> Loop:
    body = list(loop.walk())[1:]
    nested = [op for op in body if op.name in _LOOPS]
    if "hivm.loop_core_type" in loop.text or _stage_ifs(loop):
        return Loop.WHOLE
    if "autoblockify.subloop" in loop.text:
        return Loop.UNEVEN
    if not coupled(loop):
        varies = any(op.name == "scf.if" for op in body) or any(
            op.name == "scf.while" or not constants.issuperset(op.operands[:3]) for op in nested
        )
        return Loop.UNEVEN if varies else Loop.STEADY
    if any(coupled(op) and "hivm.loop_core_type" not in op.text for op in nested):
        return Loop.UNEVEN
    if any("hivm.loop_core_type" in op.text for op in nested):
        return Loop.GROUPED
    rotating = any(op.name == "hivm.hir.sync_block_wait" and op.operands for op in body)
    return Loop.ROTATING if rotating else Loop.STEADY


def kind_by_hand(loop: Op) -> Loop:
    """The units may count their turns in different loops, so no turn can be skipped."""
    if coupled(loop):
        return Loop.WHOLE
    outer = any(op.name in _LOOPS for op in list(loop.walk())[1:])
    return Loop.UNEVEN if outer else Loop.STEADY


def stages_of(loop: Op) -> Stages | None:
    """None for any other `while`, which is then walked in full."""
    before, after = loop.regions
    tests = [op for op in before.ops if op.name == "arith.cmpi"]
    plain = all(op.name in ("arith.cmpi", "arith.ori", "scf.condition") for op in before.ops)
    if not (plain and _stage_ifs(loop) and before.ops[-1].operands[1:] == before.arguments):
        return None
    if any(op.operands[0] not in before.arguments for op in tests):
        return None
    counters = [before.arguments.index(op.operands[0]) for op in tests]
    names = {after.arguments[position] for position in counters}
    increments = {
        stage: op
        for stage in _stage_ifs(loop)
        for op in stage.regions[0].ops
        if op.name == "arith.addi" and op.operands[0] in names
        if op.results[0] in stage.regions[0].ops[-1].operands
    }
    bounds, steps = {op.operands[1] for op in tests}, {op.operands[1] for op in increments.values()}
    starts = {loop.operands[position] for position in counters}
    if not len(starts) == len(bounds) == len(steps) == 1:
        return None
    return Stages(starts.pop(), bounds.pop(), steps.pop(), increments)


def _stage_ifs(loop: Op) -> list[Op]:
    return [op for op in loop.regions[-1].ops if "ssbuffer.if" in op.text]
