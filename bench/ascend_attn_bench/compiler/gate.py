"""Compiles a launch for a chip and judges the result."""

import re
from dataclasses import dataclass

from ascend_attn.chips import Chip
from ascend_attn.launch import Launch
from ascend_attn_bench.compiler.client import CompileError, run_compiler
from ascend_attn_bench.compiler.findings import OVERFLOW, Finding, degradations, overflows
from ascend_attn_bench.compiler.program import parse
from ascend_attn_bench.compiler.variant import variant_key

_MEMORIES = {"ub": "ub", "cbuf": "l1", "cc": "l0c"}


@dataclass(frozen=True, eq=False)
class Compiled:
    findings: tuple[Finding, ...]
    buffers: dict[str, int]  # bytes planned in "ub", "l1" and "l0c"
    alive: dict[str, int]  # the most bytes in use there at once; the planner spreads them out
    program: str  # scheduled MLIR in generic form; empty if the kernel does not fit
    coalesced: tuple[int, int]  # a grid axis, and how many of its programs were fused into one

    @property
    def passed(self) -> bool:
        return not self.findings


_compiled: dict[tuple[object, Chip, bool], Compiled] = {}


def compile_launch(launch: Launch, chip: Chip, fall_back: bool = False) -> Compiled:
    """Compile the variant that this launch would select. Its tensors may be on the meta device.

    A kernel that overflows is a finding. One that is rejected otherwise, by hivmc too, raises
    CompileError.
    `fall_back` is for a kernel that overflowed: it lets the compiler retry with less buffering,
    as it would for a real launch, which can take a minute.
    """
    key = variant_key(launch), chip, fall_back
    if key not in _compiled:
        reply = run_compiler(launch, chip, fall_back)
        buffers, alive = (
            {_MEMORIES.get(scope, scope): size for scope, size in reply[name].items()}
            for name in ("buffers", "alive")
        )
        findings = _judge(reply, launch, chip)
        program, coalesced = reply["program"], tuple(reply["coalesced"])
        _compiled[key] = Compiled(findings, buffers, alive, program, coalesced)
    return _compiled[key]


def _judge(reply: dict, launch: Launch, chip: Chip) -> tuple[Finding, ...]:
    log, program = reply["log"], reply["program"]
    if reply["gave_up"]:
        return (Finding(OVERFLOW, f"no memory plan after {reply['gave_up']} s of CPU time"),)
    if not program and (
        found := overflows(log, reply["buffers"].get("ub", 0), chip.unified_buffer)
    ):
        return found
    errors = re.findall(r"(?:error:|\[ERROR\]) *(.*)", log)
    if errors or reply["exit_status"] or not program:
        cause = ("\n".join(errors) or log)[:2000]
        raise CompileError(f"{launch.kernel.__name__} on {chip.name}: {cause}")
    by_hand = bool(launch.options.get("disable_auto_inject_block_sync"))
    return tuple(degradations(parse(program), log, reply["retried"], by_hand))
