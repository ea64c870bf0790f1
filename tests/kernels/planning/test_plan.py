"""A plan covers each needed key exactly once, and loads the cores evenly."""

import random
from collections import Counter, defaultdict
from itertools import product

import pytest
from hypothesis import given, settings

from ascend_attn import Geometry, Plan
from ascend_attn.pieces import pieces
from ascend_attn.planning import workspace
from ascend_attn.samples import Request, Sample
from ascend_attn.samples.batch import Paging, query_offsets
from ascend_attn.samples.tensors import int32
from ascend_attn.tiling.tiling import Tiling
from tests.kernels.strategies import calls
from tests.kernels.support import BF16, DEVICE, assert_right, chip_with, small

PAGE, CORES = 128, 20


def planned(geometry, requests, cores=CORES, **more):
    """A plan for a batch whose tensors are never made."""
    requests = [Request(*request)._replace(name=row) for row, request in enumerate(requests)]
    offsets, lengths = query_offsets(requests, "repeat"), [r.kv_len for r in requests]
    table = Paging(requests, geometry.page_size, 0).table
    sizes = {"max_rows": len(requests), "max_tokens": offsets[-1]}
    plan = Plan(geometry, **sizes, device=DEVICE, chip=chip_with(cores, geometry), **more)
    plan.refresh(*(int32(values).to(DEVICE) for values in (offsets, lengths, table)), offsets[-1])
    return plan


def seen_keys(geometry, position, kv_len):
    mask, shard = geometry.mask, geometry.mask.shard
    return [key for key in range(shard.held(kv_len)) if mask.sees(position, shard.position(key))]


@settings(max_examples=2 * settings().max_examples)
@given(calls(["paged", "mla"]) | calls(["paged", "mla"], shared=True, local=False))
def test_each_needed_tile_of_keys_is_covered_exactly_once(call):
    geometry = call.geometry
    plan = planned(geometry, call.requests, call.cores, tiling=call.tiling)
    table, width = Paging(call.requests, geometry.page_size, 0).table, plan.constants.keys
    owners = [
        (row, r.kv_len - r.q_len + i) for row, r in enumerate(call.requests) for i in range(r.q_len)
    ]

    def tile(row, key):
        return table[row][key // geometry.page_size], key % geometry.page_size // width

    needed = {
        token: {tile(row, key) for key in seen_keys(geometry, position, call.requests[row].kv_len)}
        for token, (row, position) in enumerate(owners)
    }
    covered = defaultdict(Counter)
    for piece in pieces(plan):
        wanted = set().union(*(needed[token] for token in piece.tokens))
        for kv_head, key in piece.reads:
            assert tile(piece.source, key) in wanted or not wanted
            heads = [head for head in piece.heads if head // geometry.group == kv_head]
            for token, head in product(piece.tokens, heads):
                covered[token, head][tile(piece.source, key)] += 1
    for token, head in product(needed, range(geometry.q_heads)):
        assert all(covered[token, head][each] == 1 for each in needed[token]), (token, head)


def pages_by_core(plan):
    tiles = Counter()
    for piece in pieces(plan):
        tiles[piece.core] += len(piece.reads)
    return [n * plan.constants.keys / PAGE / plan.geometry.kv_heads for n in tiles.values()]


def assert_even(geometry, requests):
    needed = sum(-(-kv_len // PAGE) for _, kv_len in requests)
    pages = pages_by_core(planned(geometry, requests, share_prefixes=False))
    assert sum(pages) <= 1.05 * needed
    assert max(pages) <= 1.15 * needed / CORES + (1 if needed < 300 else 0)


def batch_of(size, drafts):
    draw = random.Random(size)
    lengths = [min(60_000, 8 + int(200 * draw.paretovariate(1.1))) for _ in range(size)]
    return [(draw.randint(1, drafts), length) for length in lengths]


QUICK_SIZES = [*range(1, 25), 39, 40, 41, 63, 100, 257, 512]


@pytest.mark.parametrize(
    "sizes", [QUICK_SIZES, pytest.param(range(1, 513), marks=pytest.mark.slow)], ids=["some", "all"]
)
@pytest.mark.parametrize("kind", ["uniform", "long-tailed", "drafts"])
def test_no_batch_size_is_slow(kind, sizes):
    geometry = Geometry(
        *{"uniform": (16, 1), "long-tailed": (32, 8), "drafts": (16, 2)}[kind], 128, PAGE, BF16
    )
    for size in sizes:
        drafts = 6 if kind == "drafts" else 1
        assert_even(geometry, [(1, 1000)] * size if kind == "uniform" else batch_of(size, drafts))


def test_causal_prefill_visits_no_tile_above_the_diagonal():
    plan = planned(Geometry(4, 1, 128, PAGE, BF16), [(4096, 4096)])
    assert max(key - piece.tokens[-1] for piece in pieces(plan) for _, key in piece.reads) <= 0
    pages = pages_by_core(plan)
    assert max(pages) <= 1.15 * sum(pages) / CORES


def test_a_prefix_too_short_to_pay_is_not_shared():
    def sources(pages):
        plan = planned(Geometry(8, 1, 128, PAGE, BF16), [(1, pages * PAGE + 9, (0,) * pages)] * 2)
        return {(piece.source, piece.tokens) for piece in pieces(plan)}

    assert sources(1) == {(0, (0,)), (1, (1,))}
    assert (0, (0, 1)) in sources(64)


def test_a_batch_invariant_plan_never_splits_a_sequence():
    plan = planned(Geometry(8, 1, 128, PAGE, BF16, batch_invariant=True), [(1, 50 * PAGE)])
    assert pages_by_core(plan) == [50]


@pytest.mark.parametrize("heads", [(4, 2), (3, 1)], ids=str)
def test_a_batch_that_overflows_the_workspace_is_still_right(heads, monkeypatch):
    monkeypatch.setattr(workspace, "RESULT_BYTES", 0)
    early, late = [Request(2, 330, (0,) * 20)] * 4, [Request(5, 330, (1,) * 20)] * 6
    requests = [*early, *[(15, 40)] * 3, *late, (15, 40), (3, 30), (2, 20), (1, 20)]
    assert_right(Sample(small(*heads), requests), tiling=Tiling(16, (16, 32), 32, 16))


def test_rows_that_agree_only_at_the_probed_pages_share_nothing_else():
    sample = Sample(small(), [Request(1, 40 * 16 + 5, (0,) * 40)] * 8 + [(1, 80)])
    table = sample.arguments["block_table"]
    table[3, 20], table[5, 35] = table[8, 0], table[8, 1]
    assert_right(sample)


def test_a_group_that_fills_several_tiles():
    sample = Sample(small(8, 2), [Request(1 + row % 3, 330 + row, (0,) * 20) for row in range(12)])
    plan = sample.plan(chip=chip_with(3, sample.geometry), tiling=Tiling(16, (16, 32), 32, 16))
    assert len({piece.tokens for piece in pieces(plan) if len(piece.tokens) > 3}) == 3
    assert_right(sample, plan)


def test_queries_that_begin_inside_the_common_pages_see_no_later_key():
    assert_right(Sample(small(), [Request(4, 20 * 16 + end, (0,) * 21) for end in (0, 1, 2, 9)]))


def test_the_spare_steps_of_different_tile_shapes_go_to_different_cores():
    plan = planned(Geometry(16, 1, 128, PAGE, BF16), [(1, 6 * PAGE), (2, 6 * PAGE), (4, 6 * PAGE)])
    assert max(pages_by_core(plan)) == 1


def test_rows_beyond_those_that_may_share_are_still_right():
    requests = [(0, 0)] * 1020 + [Request(1, 300 + row, (0,) * 18) for row in range(8)]
    assert_right(Sample(small(), requests))
