"""The programs that the compiler makes of our kernels give the reference's results, with no race.

Each layer is compiled first, so only a few run by default. `-m slow` runs the rest.
"""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from ascend_attn import selfcheck
from ascend_attn.chips import CHIPS
from ascend_attn.pieces import pieces
from ascend_attn.planning import workspace
from ascend_attn.samples import Sample
from ascend_attn.telling import long_batches
from ascend_attn.tiling.automatic import may_span
from ascend_attn_bench.compiler import compile_launch
from ascend_attn_bench.compiler.findings import ELEMENTWISE, OVERFLOW
from ascend_attn_bench.simulator import simulated
from tests.bench.compiler.test_random_layers import cases
from tests.kernels.planning.test_large_batches import mixed, shared_tokens
from tests.kernels.strategies import batches, calls, prefix_trees
from tests.kernels.support import FP8, interpreted, launches_of, small

pytestmark = interpreted

QUICK, EXAMPLES = 3, 6  # for seed 0, and for each other. The first is always the simplest one.
SEEDS = [
    pytest.param(name, n, marks=[pytest.mark.slow] * (n > 0 or name == "A3"))
    for n in range(30)
    for name in ("910B3", "A3", "A5")
]


@st.composite
def calls_for(draw, chip):
    """A call that this chip can compile, with three batches. If it can share, the last does."""
    call = draw(calls())
    g = call.geometry
    if g.kv_dtype == FP8 and not chip.fp8:
        call = call.but(geometry=replace(g, kv_dtype=torch.int8), tiling=None)
    if call.tiling and call.tiling.schedule == "pipelined":
        call = call.but(tiling=None if chip.registers else call.tiling)
    elif call.tiling and not may_span(g, chip):
        call = call.but(tiling=replace(call.tiling, span=1, tall_span=1))
    more = batches(), prefix_trees(g.page_size) if g.paged else batches()
    return [call, *(call.but(requests=draw(each)) for each in more)]


def fits(call, chip):
    """`tune` passes over the tiles that overflow, or that gather element by element."""
    findings = (
        f for each in launches_of(call.results) for f in compile_launch(each, chip).findings
    )
    return not any(finding.kind in (OVERFLOW, ELEMENTWISE) for finding in findings)


@pytest.mark.parametrize(("name", "number"), SEEDS)
def test_random_calls(name, number):
    @seed(f"{name} {number}")
    @settings(max_examples=EXAMPLES if number else QUICK, phases=[Phase.generate])
    @given(calls_for(CHIPS[name]))
    def run(alike):
        fitting = fits(alike[0], CHIPS[name])
        for call in alike:
            sample = call.sample()
            wrong = sample.mismatch(*(call if fitting else call.but(tiling=None)).attend(sample))
            assert wrong is None, wrong

    with simulated(CHIPS[name], number):
        run()


@pytest.mark.parametrize("name", ["910B3", "A5"])
def test_a_plan_for_hundreds_of_rows_that_overflow_the_workspace(name, monkeypatch):
    monkeypatch.setattr(workspace, "RESULT_BYTES", 0)
    sample = Sample(small(7, 1), mixed(300))
    expected = sample.plan(chip=CHIPS[name])
    with simulated(CHIPS[name]):
        plan = sample.plan(chip=CHIPS[name])
    assert shared_tokens(plan) and list(pieces(plan)) == list(pieces(expected))


@pytest.mark.parametrize(("layer", "chip"), list(cases()))
def test_layers_of_real_sizes(layer, chip):
    """These fill the on-chip memories, so that the compiler must reuse their addresses."""
    cpu = torch.device("cpu")
    with simulated(chip):
        trials = [trial for trial, _ in selfcheck._trials(layer)]
        for batch in long_batches(layer.geometry, chip):
            trials.append(functools.partial(selfcheck._attend, batch=batch))
        for trial in trials:
            wrong = trial(layer, device=cpu)()
            assert wrong is None, wrong
