"""Bytes of keys and values that the kernels really load, counted on a chip of 20 cores."""

import random

import pytest
import torch

from ascend_attn.chips import current_chip
from ascend_attn.samples import Arrangement, Request, Sample
from ascend_attn.tiling.choice import schedule_for
from tests.kernels.support import BF16, interpreted, kv_traffic, latent, page_bytes, small

pytestmark = interpreted
PAGE, CORES = 128, 20


def long_tailed(requests, queries=lambda draw: 1):
    draw = random.Random(0)
    return [
        (queries(draw), 8 + min(9000, int(draw.paretovariate(1.1) * 250))) for _ in range(requests)
    ]


def pages_needed(sample):
    left, chunk = sample.geometry.mask.window_size[0], sample.geometry.mask.attention_chunk
    pages = 0
    for q_len, kv_len, *_ in (request for request in sample.requests if request.live):
        oldest = kv_len - q_len
        first = max(0, oldest - left if left >= 0 else 0, oldest - oldest % chunk if chunk else 0)
        pages += (kv_len - 1) // PAGE - first // PAGE + 1
    return pages


def one_read(sample):
    """Of a page. The pipelined schedule loads a latent tile as keys, and later again as values."""
    twice = sample.geometry.latent and schedule_for(current_chip()) == "pipelined"
    return page_bytes(sample) + twice * sample.k[0].nbytes


def assert_lean_and_even(sample):
    assert pages_needed(sample) >= 300
    needed, traffic = pages_needed(sample) * one_read(sample), kv_traffic(sample)
    assert traffic.total <= 1.05 * needed
    assert traffic.busiest <= 1.15 * needed / CORES


BATCHES = {
    "one request": [(1, 301 * PAGE)],
    "uniform": [(1, 13 * PAGE)] * 24,
    "hundreds of short requests": [(1, PAGE)] * 310,
    "one long among short": [(1, 100)] * 20 + [(1, 270 * PAGE)] + [(1, 200)] * 9,
    "long-tailed": long_tailed(50),
    "one draft": [(4, 301 * PAGE)],
    "uneven drafts": long_tailed(50, lambda draw: draw.randint(1, 8)),
}


@pytest.mark.parametrize("name", BATCHES)
def test_decode_reads_each_page_once_and_evenly(name):
    assert_lean_and_even(Sample(small(8, 2, page_size=PAGE), BATCHES[name]))


@pytest.mark.parametrize(
    "geometry",
    [
        small(1, 1, page_size=PAGE),
        small(7, 1, page_size=PAGE),
        small(16, 1, page_size=PAGE),
        latent(16, page_size=PAGE),
    ],
    ids=["MHA", "group of 7", "group of 16", "MLA"],
)
def test_a_group_of_heads_and_its_drafts_share_one_read(geometry, each_schedule):
    requests = [(1 + row % 4, 19 * PAGE) for row in range(16)]
    assert_lean_and_even(Sample(geometry, requests))


@pytest.mark.parametrize("local", [{"window_size": (1500, 0)}, {"attention_chunk": 2048}], ids=str)
def test_pages_outside_a_window_are_not_read(local):
    requests = [(1 + row % 3, 3500 + 21 * row) for row in range(25)]
    geometry = small(4, 1, page_size=PAGE, **local)
    assert_lean_and_even(Sample(geometry, requests, Arrangement(freed_pages=True)))


def test_a_two_sided_window_reads_only_near_the_diagonal():
    sample = Sample(small(1, 1, page_size=PAGE, causal=False, window_size=(8, 8)), [(2048, 2048)])
    assert kv_traffic(sample).total <= 3 * 16 * page_bytes(sample)


def test_padding_rows_read_nothing():
    live = [(1, 3 * PAGE), (2, PAGE)]
    sample = Sample(
        small(page_size=PAGE), [*live, (0, 500), (4, 0), (0, 0)], Arrangement(pad_tokens=9)
    )
    assert kv_traffic(sample).total == 4 * page_bytes(sample)


def test_causal_prefill_skips_the_tiles_above_the_diagonal():
    def read(causal):
        return kv_traffic(Sample(small(1, 1, page_size=PAGE, causal=causal), [(2048, 2048)])).total

    assert read(causal=True) <= 0.57 * read(causal=False)


def test_int8_halves_the_bytes():
    def read(kv_dtype):
        geometry = small(page_size=PAGE, dtype=BF16, kv_dtype=kv_dtype)
        return kv_traffic(Sample(geometry, [(1, 7 * PAGE), (3, 3 * PAGE)])).total

    assert 2 * read(torch.int8) == read(BF16)


def on_prefix(label, requests, pages, q_len=1):
    return [Request(q_len, pages * PAGE + 9 + 7 * row, (label,) * pages) for row in range(requests)]


def shuffled(requests):
    return random.Random(0).sample(requests, len(requests))


SHARING = {
    "16 requests on 8K": (small(4, 1, page_size=PAGE), on_prefix(0, 16, 64)),
    "groups in any order, beside loners": (
        small(4, 2, page_size=PAGE),
        shuffled(on_prefix(0, 6, 20) + on_prefix(1, 3, 30) + on_prefix(2, 9, 8) + [(1, 700)] * 3),
    ),
    "drafts": (small(4, 1, page_size=PAGE), on_prefix(0, 4, 32, 3) + on_prefix(0, 4, 32, 1)),
    "int8": (small(4, 1, page_size=PAGE, kv_dtype=torch.int8), on_prefix(0, 8, 32)),
    "MLA": (latent(8, page_size=PAGE), on_prefix(0, 4, 32)),
    "two documents after one system prompt": (
        small(4, 1, page_size=PAGE),
        [Request(1, 33 * PAGE + row + 1, (0,) + (row % 2,) * 32) for row in range(12)],
    ),
    "one request leaves the prefix early": (
        small(4, 1, page_size=PAGE),
        [Request(1, 6 * PAGE, (0,) * 4), *on_prefix(0, 8, 48)],
    ),
}


@pytest.mark.parametrize("name", SHARING)
def test_a_shared_prefix_is_read_once(name):
    sample = Sample(*SHARING[name])
    assert kv_traffic(sample).total <= 1.3 * len(sample.paging.filled) * one_read(sample)


@pytest.mark.parametrize("how", ["window", "batch invariance", "switched off"])
def test_where_sharing_is_ruled_out_each_request_reads_its_own(how):
    fields = {"window": {"window_size": (5000, 0)}, "batch invariance": {"batch_invariant": True}}
    sample = Sample(small(4, 1, page_size=PAGE, **fields.get(how, {})), on_prefix(0, 4, 16))
    traffic = kv_traffic(sample, share_prefixes=how != "switched off")
    assert 4 * 16 <= traffic.total / page_bytes(sample) <= 4 * 17
