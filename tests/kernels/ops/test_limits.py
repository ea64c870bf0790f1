"""Contexts, batches and offsets far beyond the usual."""

import resource
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from ascend_attn import Plan
from ascend_attn.pieces import pieces
from ascend_attn.samples import Arrangement, Sample
from ascend_attn.samples.tensors import int32
from tests.kernels.support import (
    BF16,
    DEVICE,
    assert_right,
    attend,
    chip_with,
    interpreted,
    latent,
    small,
)


@contextmanager
def memory_cap(extra_bytes):
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (data_pages * resource.getpagesize() + extra_bytes, before[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def test_a_context_of_a_million_tokens():
    assert_right(Sample(small(2, 1, page_size=1024), [(2, 2**20)], q_gain=3), cores=20)


@pytest.mark.parametrize("local", [{"window_size": (100, 0)}, {"attention_chunk": 1000}], ids=str)
def test_masks_and_alibi_are_exact_at_the_longest_context(local):
    near = Sample(
        small(page_size=1024, **local), [(1, 2024), (40, 2030)], alibi_slopes=torch.ones(4) / 8
    )
    expected, pages = near.expected, 16250  # 16,640,000 tokens, a whole number of chunks
    table = near.arguments["block_table"]
    near.arguments["block_table"] = torch.cat([table.new_zeros(2, pages), table], 1)
    near.arguments["seqused_k"] += pages * 1024
    torch.testing.assert_close(attend(near), expected, check_dtype=False, rtol=5e-5, atol=5e-5)


def test_more_than_2_to_the_31_steps_are_all_shared_out():
    queries, keys, cores = 2**19, 2**24, 20
    geometry = small(1, 1)
    plan = Plan(
        geometry, max_rows=1, max_tokens=queries, device=DEVICE, chip=chip_with(cores, geometry)
    )
    table = torch.zeros(1, keys // 16, dtype=torch.int32, device=DEVICE)
    plan.refresh(int32([0, queries]).to(DEVICE), int32([keys]).to(DEVICE), table, queries)
    steps = Counter()
    for piece in pieces(plan):
        steps[piece.core] += len(piece.steps)
    ends = range(keys - queries + plan.tiling.prefill, keys + 1, plan.tiling.prefill)
    assert steps.total() == sum(end // 16 for end in ends) > 2**31
    assert min(steps[core] for core in range(cores)) > 0.999 * steps.total() / cores


@interpreted
@pytest.mark.parametrize(
    "requests",
    [pytest.param([(1, 20)] * 2560, marks=pytest.mark.slow), [(1, 327_680)]],
    ids=["2,560 requests", "320K tokens"],
)
def test_ten_times_the_usual_size_under_a_memory_cap(requests):
    sample = Sample(small(2, 1, page_size=128), requests, q_gain=3)
    with memory_cap(256 << 20):
        result = attend(sample, cores=20)
    assert sample.mismatch(*result) is None


@pytest.mark.parametrize("layout", ["HND", "interleaved"])
@pytest.mark.parametrize("geometry", [small(dtype=BF16), latent(dtype=BF16)], ids=["paged", "mla"])
def test_pages_beyond_element_2_to_the_31(geometry, layout):
    arrangement = Arrangement(layout, first_page=2**31 // 512)
    assert_right(Sample(geometry, [(1, 70), (3, 40), (20, 20)], arrangement))


def far_apart(tensor):
    """The same values, with the last token beyond element 2**31."""
    stride = 2**31 // (len(tensor) - 2) // 16 * 16
    view = tensor.new_empty(len(tensor) * stride).as_strided(
        tensor.shape, (stride, *tensor.stride()[1:])
    )
    return view.copy_(tensor)


@pytest.mark.parametrize("page_size", [16, 0], ids=["paged", "varlen"])
@pytest.mark.parametrize("last", [(1, 1), (3, 3), (140, 140)], ids=str)
def test_tokens_beyond_element_2_to_the_31(page_size, last):
    sample = Sample(small(page_size=page_size, dtype=BF16), [(150, 150), last])
    out = far_apart(torch.zeros_like(sample.q))
    sample.q = far_apart(sample.q)
    if not page_size:
        sample.k = far_apart(sample.k)
    assert sample.mismatch(sample.run(out=out)) is None
