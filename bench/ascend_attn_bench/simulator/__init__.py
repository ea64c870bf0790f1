"""Runs the programs that the Ascend compiler schedules, with no NPU.

`translator` turns a program into Python, and `instructions` says on which pipe each instruction
runs and what it waits for. The estimate adds the time that this takes. `computing` adds the values,
and `simulate` runs them and checks that flags and barriers order every conflicting access.
"""

from ascend_attn_bench.simulator.faults import Fault, ProgramFault, UnknownInstruction
from ascend_attn_bench.simulator.run import simulate, simulated

__all__ = ["Fault", "ProgramFault", "UnknownInstruction", "simulate", "simulated"]
