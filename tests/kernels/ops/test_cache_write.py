"""A cache write changes its slots, and nothing else."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_attn import Geometry
from ascend_attn.samples import Arrangement, WriteSample
from tests.kernels import strategies
from tests.kernels.support import BF16, QUANTIZED, chip_for, layer_options, small


@st.composite
def slot_lists(draw, count):
    """Runs of neighbours, lone slots, padding and slots outside the cache. None comes twice."""
    runs = st.builds(lambda at, n: range(at, at + n), st.integers(-3, count), st.integers(1, 70))
    lone = st.lists(st.integers(-1, count - 1) | st.just(-1), max_size=8)
    slots = [slot for part in draw(st.lists(runs | lone, max_size=5)) for slot in part]
    return [slot for at, slot in enumerate(slots) if slot == -1 or slot not in slots[:at]]


def assert_written(geometry, *batch, **options):
    sample = WriteSample(geometry, *batch, **options)
    with chip_for(geometry):
        sample.run()
    assert sample.mismatch() is None


@settings(max_examples=3 * settings().max_examples)
@given(strategies.geometries(local=False), strategies.arrangements, st.data())
def test_only_the_slots_change(geometry, arrangement, data):
    slots = data.draw(slot_lists(4 * geometry.page_size))
    scales = layer_options(geometry, scales=data.draw(strategies.layers(geometry))["scales"])
    slot_dtype = data.draw(st.sampled_from([torch.int32, torch.int64]))
    assert_written(geometry, slots, arrangement, slot_dtype=slot_dtype, **scales)


def test_an_idle_ranks_dummy_batch_leaves_the_cache_unchanged():
    sample = WriteSample(small(), [-1] * 70, gain=torch.nan)
    before = [cache.clone() for cache in sample.caches]
    sample.run()
    assert all(map(torch.equal, sample.caches, before))


def test_runs_at_every_alignment_and_slots_that_only_look_like_runs():
    """In a batch so long that each program gets whole runs."""
    runs = [[*range(64 * at + at, 64 * at + at + 16)] for at in range(48)]
    for at in range(16):  # a run but for one slot
        runs += [[slot + 3200 + 32 * at + 16 * (slot == at) for slot in range(16)]]
    runs += [[*range(-1, 15)], [*range(4096 - 8, 4096 + 8)], [*range(4096, 4096 + 16)]]
    runs[0] = [-1] * 16
    slots = [slot for run in runs for slot in run]
    assert_written(small(page_size=32), slots, Arrangement("padded"), pages=128)


@pytest.mark.parametrize("kv_dtype", QUANTIZED)
def test_quantising_saturates(kv_dtype):
    assert_written(small(kv_dtype=kv_dtype), gain=20)


@pytest.mark.parametrize("dim", [80, 128, 512])
@pytest.mark.parametrize("kv_heads", [1, 3, 32])
def test_real_shapes(kv_heads, dim):
    assert_written(Geometry(kv_heads, kv_heads, dim, 32, BF16))


def test_a_wide_quantised_row_that_moves_in_two_parts():
    geometry = small(3, 3, 304, kv_dtype=torch.int8, v_head_dim=496)
    assert_written(geometry, [*range(3, 40), 50], **layer_options(geometry))


def test_a_slot_beyond_element_2_to_the_31():
    assert_written(Geometry(2, 2, 64, 128, BF16), None, Arrangement(first_page=131072))


def test_a_64_bit_slot_outside_the_cache_does_not_wrap_into_it():
    assert_written(small(), [2**32 + 3, 4, -(2**32) + 5], slot_dtype=torch.int64)
