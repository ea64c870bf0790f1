"""Bad device values never lead a kernel outside its tensors, and the validator names them."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_attn.samples import Sample
from ascend_attn.samples.tensors import int32
from ascend_attn.validate import validate_paged, validate_slots, validate_varlen
from tests.kernels.strategies import calls
from tests.kernels.support import assert_same, attend, by_request, interpreted, small

INDICES = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table")
wild = st.integers(-3, 400) | st.sampled_from([-(2**31), -(2**30), 2**24, 2**30, 2**31 - 1])


def validate(sample):
    indices = {name: value for name, value in sample.arguments.items() if name in INDICES}
    indices |= {"shard": sample.geometry.mask.shard} if sample.geometry.latent else {}
    check = validate_paged if sample.geometry.page_size else validate_varlen
    check(sample.q, sample.k, **indices)


@interpreted
@settings(max_examples=3 * settings().max_examples)
@given(calls() | calls(["paged", "mla"], shared=True, local=False), st.data())
def test_no_value_leads_a_kernel_astray(call, data):
    """The memory check is the judge. And whatever the validator accepts has the right answer."""
    sample = call.sample()
    for tensor in sample.q, sample.k, sample.v:  # changed values may rightly lead to unused memory
        tensor.copy_(tensor.float().nan_to_num())
    for _ in range(data.draw(st.integers(1, 4))):
        name = data.draw(st.sampled_from([name for name in INDICES if name in sample.arguments]))
        values = sample.arguments[name].view(-1)
        at, value = data.draw(st.integers(0, len(values) - 1)), data.draw(wild)
        # No table limits the length of an unpaged sequence, and millions of keys take too long.
        values[at] = min(value, 3000) if name == "cu_seqlens_k" and at else value
    out, _ = call.attend(sample)
    try:
        validate(sample)
    except ValueError:
        return
    assert sample.mismatch(out) is None


@pytest.mark.parametrize(
    ("name", "at", "value"),
    [
        ("seqused_k", 1, 2**31 - 1),
        ("seqused_k", 1, -5),
        ("block_table", (1, 0), 2**31 - 1),
        ("block_table", (1, 1), -1),
    ],
)
def test_a_bad_row_leaves_the_others_right(name, at, value):
    sample = Sample(small(), [(1, 40), (2, 30), (20, 20)])
    before = by_request(sample, attend(sample))
    sample.arguments[name][at] = value
    after = by_request(sample, attend(sample))
    assert_same({0: after[0], 2: after[2]}, {0: before[0], 2: before[2]})


@given(calls())
def test_the_validator_accepts_every_good_batch(call):
    assert validate(call.sample()) is None


@pytest.mark.parametrize(
    ("page_size", "name", "at", "value", "message"),
    [
        (16, "seqused_k", 1, 49, "seqused_k[1] is 49, but the block table's 3 pages of 16 hold 48"),
        (16, "seqused_k", 2, -1, "seqused_k[2] is -1, but a length cannot be negative"),
        (16, "block_table", (1, 1), 9, "block_table[1, 1] is 9, but the cache has pages 0 to 8"),
        (16, "block_table", (0, 2), -1, "block_table[0, 2] is -1"),
        (16, "cu_seqlens_q", 3, 24, "cu_seqlens_q[3] is 24, but q has 23 tokens"),
        (16, "cu_seqlens_q", 0, -1, "cu_seqlens_q[0] is -1"),
        (
            16,
            "cu_seqlens_q",
            2,
            0,
            "cu_seqlens_q[2] is 0, but that token belongs to an earlier row",
        ),
        (0, "cu_seqlens_k", 0, -(2**31), "cu_seqlens_k[0] is -2147483648"),
        (0, "cu_seqlens_k", 3, 92, "cu_seqlens_k[3] is 92, but k has 91 tokens"),
    ],
)
def test_the_validator_names_a_bad_value(page_size, name, at, value, message):
    sample = Sample(small(page_size=page_size), [(1, 40), (2, 30), (20, 20)])
    sample.arguments[name][at] = value
    with pytest.raises(ValueError, match=re.escape(message)):
        validate(sample)


def test_the_validator_names_a_context_past_the_limit():
    batch = {"cu_seqlens_q": int32([0, 1]), "seqused_k": int32([2**24 + 1])}
    q, cache = torch.empty(1, 1, 16), torch.empty(1, 1024, 1, 16)
    with pytest.raises(ValueError, match="is 16777217, but the limit is 16777216 keys"):
        validate_paged(q, cache, **batch, block_table=torch.zeros(1, 2**15, dtype=torch.int32))


def test_the_validator_ignores_table_entries_past_a_sequence():
    sample = Sample(small(), [(1, 40), (2, 32)])
    sample.arguments["block_table"][1, 2] = -1
    assert validate(sample) is None


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([0, 64], r"\[1\] is 64, but the cache has slots 0 to 63"),
        ([-2], r"\[0\] is -2"),
        ([7, -1, -1, 7], r"\[3\] is 7, but an earlier token"),
    ],
)
def test_the_validator_names_a_bad_slot(slots, message):
    cache = torch.empty(4, 16, 1, 16)
    validate_slots(int32([63, -1, -1, 0]), cache)
    with pytest.raises(ValueError, match="slot_mapping" + message):
        validate_slots(int32(slots), cache)
