"""Each fault is found in a kernel that has it, in whatever order the units take their turns."""

import re

import pytest
import torch

from ascend_attn.chips import CHIPS
from ascend_attn_bench.compiler import compile_launch
from ascend_attn_bench.compiler.findings import UNGUARDED
from ascend_attn_bench.simulator import ProgramFault, UnknownInstruction, simulate
from ascend_attn_bench.simulator.faults import (
    DEADLOCK,
    FLAG_LEFT_SET,
    FLAG_OVERFLOW,
    OUTSIDE,
    OVERLAP,
    RACE,
)
from tests.bench.simulator import faulty_kernels as kernels

A2, A5 = CHIPS["910B3"], CHIPS["A5"]
ORDERS = range(12)  # these seeds give all six orders of a core's three units
both_compilers = pytest.mark.parametrize("chip", [A2, A5], ids=["A2", "A5"])


def outcome(case, chip=A2, order=0, edit=None):
    """The kinds of fault found, and whether the result was right."""
    launch, out, expected = case
    program = edit and edit(compile_launch(launch, chip).program)
    out.fill_(torch.nan)
    try:
        simulate(launch, chip, order, program)
        kinds = set()
    except ProgramFault as error:
        kinds = {fault.kind for fault in error.faults}
    return kinds, torch.allclose(out, expected, atol=1e-5)


def faults(case, chip=A2, edit=None):
    first, *others = (outcome(case, chip, order, edit)[0] for order in ORDERS)
    assert all(each == first for each in others)
    return first


def without(*patterns):
    """An edit that drops the instructions that match."""

    def edit(program):
        kept = [line for line in program.splitlines() if not re.search("|".join(patterns), line)]
        assert len(kept) < len(program.splitlines())
        return "\n".join(kept)

    return edit


@both_compilers
@pytest.mark.parametrize("options", [{}, {"unit_flag": True}], ids=["flags", "unit flag"])
def test_a_sound_ring_is_right_in_every_order(chip, options):
    case = kernels.ring(**options)
    assert all(outcome(case, chip, order) == (set(), True) for order in ORDERS)


@both_compilers
@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ({"slots": 2, "ahead": 3}, {RACE}),
        ({"fault": "wrong pipe"}, {RACE}),
        ({"fault": "same rows"}, {RACE}),
        ({"fault": "no flag"}, {DEADLOCK}),
        ({"fault": "no wait"}, {RACE, FLAG_LEFT_SET}),
        ({"fault": "one wait less"}, {FLAG_LEFT_SET}),
        ({"slots": 16, "ahead": 16, "rounds": 20}, {FLAG_OVERFLOW}),
        ({"slots": 15, "ahead": 15, "rounds": 20}, set()),
    ],
    ids=lambda each: str(sorted(each) if isinstance(each, set) else each),
)
def test_faults_of_a_ring(chip, fault, found):
    assert faults(kernels.ring(**fault), chip) == found


def test_a_race_is_found_even_where_the_result_came_out_right():
    assert outcome(kernels.ring("wrong pipe")) == ({RACE}, True)


def test_a_race_names_both_instructions_and_the_tensor():
    with pytest.raises(ProgramFault) as caught:
        simulate(kernels.ring("wrong pipe")[0], A2)
    assert re.search(
        r"_ring on 910B3: race: fixpipe at line \d+ \(FIX of the cube of core 0\) writes ring "
        r"where load at line \d+ \(MTE2 of vector unit \d of core 0\) reads",
        str(caught.value),
    )


def test_a_loop_that_the_compiler_runs_though_it_is_empty():
    """When this fails, the compiler has been mended."""
    assert outcome(kernels.zeroed_in_a_loop(2)) == (set(), True)
    launch, out, expected = case = kernels.zeroed_in_a_loop(0)
    assert outcome(case) == (set(), False)
    launch.run()
    assert torch.equal(out, expected)


def test_tiles_that_the_compiler_hands_over_with_no_flags():
    branch, outside = kernels.branch_round_a_dot(), kernels.sum_outside_a_scope()
    assert outcome(branch) == (set(), False)
    assert faults(outside) == {RACE}
    for launch, *_ in branch, outside:
        assert [finding.kind for finding in compile_launch(launch, A2).findings] == [UNGUARDED]


@both_compilers
def test_cores_are_ordered_only_by_a_barrier(chip):
    assert outcome(kernels.neighbours(), chip) == (set(), True)
    assert faults(kernels.neighbours(shift=1), chip) == {RACE}
    case = kernels.neighbours(shift=1, barrier=True)
    assert all(outcome(case, chip, order) == (set(), True) for order in ORDERS)


@both_compilers
@pytest.mark.parametrize(
    ("dropped", "found"),
    [
        ("_flag.*set_pipe = \\S*MTE2.*wait_pipe = \\S*PIPE_V", RACE),
        ("_flag.*set_pipe = \\S*PIPE_V.*wait_pipe = \\S*MTE3", RACE),
        ("_flag.*set_pipe = \\S*MTE3.*wait_pipe = \\S*MTE2", RACE),
        ("set_flag.*set_pipe = \\S*MTE2", DEADLOCK),
    ],
)
def test_a_dropped_flag_between_pipes(chip, dropped, found):
    assert faults(kernels.neighbours(), chip, without(dropped)) == {found}


def test_a_dropped_wait_between_pipes():
    dropped = without("wait_flag.*set_pipe = \\S*PIPE_V.*wait_pipe = \\S*MTE3")
    assert faults(kernels.neighbours(), A2, dropped) & {FLAG_LEFT_SET, FLAG_OVERFLOW}


def test_dependent_vector_instructions_need_a_barrier():
    assert faults(kernels.neighbours(), A2, without("pipe_barrier.*PIPE_V")) == {RACE}


@pytest.mark.parametrize(
    "dropped", ["set_pipe = \\S*PIPE_M>.*wait_pipe = \\S*FIX", "set_pipe = \\S*FIX"]
)
def test_a_dropped_flag_in_the_cube(dropped):
    assert faults(kernels.ring(), A2, without(dropped)) == {RACE}


@pytest.mark.parametrize("instruction", ["mmadL1", "fixpipe"])
def test_a_unit_flag_that_one_side_does_not_turn(instruction):
    def edit(program):
        return re.sub(
            rf"({instruction}.*)ENABLED_WITH_UPDATE", r"\1ENABLED_WITHOUT_UPDATE", program
        )

    assert faults(kernels.ring(unit_flag=True), A2, edit) == {DEADLOCK}


def placed(address):
    """An edit that gives each buffer of the unified buffer the address `address(number)`."""

    def edit(program):
        numbers = iter(range(1000))

        def replace(found):
            number = next(numbers)
            value = f"<{{value = {address(number)} : i64}}> : () -> i64"
            return f'%at{number} = "arith.constant"() {value}\n{found[1]}(%at{number}){found[2]}'

        return re.sub(r'(%\w+ = "hivm.hir.pointer_cast")\(%\w+\)(.*<ub>)', replace, program)

    return edit


def test_overlapping_buffers():
    case = kernels.neighbours()
    assert outcome(case, edit=placed(lambda number: 4096 * number))[0] == set()
    kinds, right = outcome(case, edit=placed(lambda number: 2048 * number))
    assert OVERLAP in kinds and not right


@both_compilers
def test_addresses_outside_a_tensor_or_a_memory(chip):
    assert faults(kernels.neighbours(tiles=1), chip) == {OUTSIDE}
    beyond = placed(lambda number: chip.unified_buffer - 32 + 4096 * number)
    assert faults(kernels.neighbours(), chip, beyond) == {OUTSIDE}


def test_an_address_outside_its_buffer_but_inside_the_memory():
    def edit(program):
        flattened = r'collapse_shape"(\(%\w+\)) <{.*}>( : \(memref<32x32xf32, \S*<ub>)'
        parts = {"offsets": 8, "sizes": 1024, "strides": 1}
        shifted = ", ".join(f"static_{name} = array<i64: {n}>" for name, n in parts.items())
        return re.sub(flattened, rf'reinterpret_cast"\1 <{{{shifted}}}>\2', program)

    assert faults(kernels.neighbours(), A2, edit) == {OUTSIDE}


@both_compilers
def test_memory_that_was_never_written_holds_nan(chip):
    launch, out, _ = case = kernels.neighbours()
    outcome(case, chip, edit=without('"hivm.hir.load"'))
    assert out.isnan().all() and launch.args[1].isnan().all()


@pytest.mark.parametrize(("a", "b", "x"), [(70_000, 3, 1.0), (-7, 2, 1.0), (-7, 2, torch.nan)])
def test_scalars_overflow_and_divide_as_in_the_interpreter(a, b, x):
    (launch, simulated), (twin, interpreted) = (kernels.scalars(a, b, x) for _ in range(2))
    simulate(launch, A2)
    twin.run()
    assert torch.equal(simulated, interpreted)


def test_an_unknown_instruction_is_an_error():
    with pytest.raises(UnknownInstruction, match=r"does not know vcumsum at line \d+"):
        simulate(kernels.running_sum(), A2)


def test_tensors_without_values_are_refused_by_name():
    launch = kernels.running_sum()
    with pytest.raises(ValueError, match="but source is on meta"):
        simulate(launch._replace(args=(launch.args[0].to("meta"), launch.args[1])), A2)
