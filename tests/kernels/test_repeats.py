"""A repeat launches what a checked call would, and keeps none of its rows."""

import weakref
from functools import partial
from unittest import mock

import pytest
import torch

import ascend_attn
from ascend_attn.repeats import Repeat, Repeats
from ascend_attn.runtime import device_type

DEVICE = device_type()


@pytest.fixture
def write():
    """Writes rows at slots 0, 1, 2... of its cache, and counts the calls that were checked."""
    repeats, cache = Repeats(), torch.zeros(2, 1, 16, 2, 16, device=DEVICE)

    def write(rows):
        slots = torch.arange(len(rows), device=DEVICE)
        call = partial(write.checked, rows, rows, *cache, slots)
        repeats.run("write", call, cache, len(rows), key=rows, value=rows, slots=slots)
        assert torch.equal(cache[1, 0, : len(rows)], rows)

    def checked(*arguments):
        write.checks += 1
        ascend_attn.reshape_and_cache(*arguments)

    write.checked, write.checks = checked, 0
    return write


def test_only_the_first_call_and_new_strides_are_checked(write):
    for tokens in 0, 3, 1, 16:
        write(torch.randn(tokens, 2, 16, device=DEVICE))
    assert write.checks == 2  # an empty call launches nothing to repeat
    write(torch.randn(5, 4, 16, device=DEVICE)[:, ::2])
    assert write.checks == 3
    with pytest.raises(ValueError, match="must have shape"):
        write(torch.randn(5, 4, 16, device=DEVICE).as_strided((5, 1, 16), (64, 32, 1)))


def test_no_row_is_kept_alive(write):
    rows = torch.randn(3, 2, 16, device=DEVICE)
    with ascend_attn.launch.intercept(lambda launch: None), pytest.raises(AssertionError):
        write(rows)
    alive = weakref.ref(rows)
    del rows
    assert alive() is None


def test_triton_looks_a_repeated_launch_up_once():
    kernel, launcher = mock.MagicMock(), []
    for argument in range(3):
        repeat = Repeat(kernel, (20,), (argument,), {})
        repeat.launcher = launcher
        repeat.run()
    compiled = kernel[20,].return_value
    assert [call.args for call in kernel[20,].call_args_list] == [(0,)]
    compiled.__getitem__.assert_called_once_with((20, 1, 1))
    assert [call.args for call in launcher[0].call_args_list] == [(1,), (2,)]
