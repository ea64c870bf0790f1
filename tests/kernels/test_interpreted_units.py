"""In the interpreter, a program's scopes run side by side, and only their flags order them."""

import pytest
import torch
import triton
import triton.language as tl

from ascend_attn.device import units
from ascend_attn.device.units import al
from tests.kernels.support import interpreted

pytestmark = interpreted


@pytest.fixture(autouse=True)
def memory_check():
    """These kernels load what they stored."""


@triton.jit
def relay(numbers, sets: tl.constexpr):
    with al.scope(core_mode="cube"):
        units.wait_for_vectors(0)
        tl.store(numbers + 2, tl.load(numbers) + tl.load(numbers + 1))
        units.tell_vectors(1)
    with al.scope(core_mode="vector"):
        tl.store(numbers + units.half(), 10 + units.half())
        if units.half() < sets:
            units.tell_cube(0)
        units.wait_for_cube(1)
        tl.store(numbers + 3 + units.half(), 2 * tl.load(numbers + 2))


def test_the_cube_waits_for_both_vector_units_and_they_for_it():
    numbers = torch.zeros(5, dtype=torch.int32)
    relay[(1,)](numbers, 2)
    assert numbers.tolist() == [10, 11, 21, 42, 42]


def test_a_flag_that_one_unit_never_sets_is_a_deadlock():
    with pytest.raises(Exception, match="deadlock: cube waits for flag 0"):
        relay[(1,)](torch.zeros(5, dtype=torch.int32), 1)


@triton.jit
def exchange_counters(numbers, iteration_count, failing_index):
    with al.scope(core_mode="cube"):
        for _ in range(iteration_count):
            units.wait_for_vectors(0)
            tl.store(numbers + 2, tl.load(numbers) + tl.load(numbers + 1))
            units.tell_vectors(1)
    with al.scope(core_mode="vector"):
        for index in range(iteration_count):
            assert index != failing_index or units.half() == 0, "vector 1 failed"
            tl.store(numbers + units.half(), tl.load(numbers + 2) + 1)
            units.tell_cube(0)
            units.wait_for_cube(1)


def test_each_wait_consumes_one_flag_from_each_partner():
    numbers = torch.zeros(3, dtype=torch.int32)
    exchange_counters[(2,)](numbers, 3, -1)
    assert numbers.tolist() == [63, 63, 126]


@pytest.mark.parametrize("failing_index", [0, 2])
def test_an_error_unwinds_the_other_units(failing_index, monkeypatch):
    from greenlet import greenlet

    from ascend_attn.interpreter import scheduler

    coroutines = []

    def create_coroutine(body):
        coroutines.append(greenlet(body))
        return coroutines[-1]

    monkeypatch.setattr(scheduler, "greenlet", create_coroutine)
    numbers = torch.zeros(3, dtype=torch.int32)
    with pytest.raises(Exception, match="vector 1 failed"):
        exchange_counters[(2,)](numbers, 3, failing_index)
    assert numbers[2] == {0: 0, 2: 6}[failing_index]
    assert [coroutine.dead for coroutine in coroutines] == [True] * 3
