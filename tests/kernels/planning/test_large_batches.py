"""Many rows are planned in slices, and a plan's limits cost no more than they must."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch

from ascend_attn import Geometry, Plan
from ascend_attn.chips import CHIPS
from ascend_attn.device.plan.records import SHARED_KEYS, Queue, Task, read_wide_record
from ascend_attn.pieces import pieces
from ascend_attn.planning import workspace
from ascend_attn.samples import Arrangement, Request, Sample
from ascend_attn.samples.tensors import int32
from ascend_attn.tiling.tiling import SCHEDULES, Tiling
from tests.kernels.support import (
    BF16,
    DEVICE,
    Traffic,
    assert_right,
    chip_with,
    interpreted,
    launches_of,
    ring_bytes,
    small,
)

PAGE = 128
TILING = Tiling(16, (16, 32), 32, 16)


def tasks_of(plan):
    for queue in plan.buffers.queues:
        count = read_wide_record(Queue, queue[0].tolist()).tasks
        assert count <= plan.capacity
        yield from (read_wide_record(Task, words) for words in queue[1 : 1 + count].tolist())


def shared_tokens(plan):
    return sum(task.tokens for task in tasks_of(plan) if task.covers == SHARED_KEYS.value)


def mixed(rows, seed=0):
    """Decodes, drafts, prompts and padding, some of them in three groups."""
    draw = random.Random(seed)
    queries = draw.choices([0, 1, 2, 5, 11, 40], [2, 8, 3, 2, 1, 0.4], k=rows)
    prefixes = [(draw.randrange(3),) * draw.choice([0, 0, 6, 7]) for _ in range(rows)]
    return [
        Request(tokens, (draw.random() > 0.1) * (16 * len(prefix) + tokens + row % 9), prefix, row)
        for row, (tokens, prefix) in enumerate(zip(queries, prefixes, strict=True))
    ]


def on_one_prefix(geometry, rows, queries, pages, context, **settings):
    settings = {"max_tokens": rows * queries, "chip": CHIPS["910B3"]} | settings
    plan = Plan(geometry, max_rows=rows, device=DEVICE, **settings)
    table = torch.arange(rows * (context // PAGE), dtype=torch.int32).view(rows, -1)
    table[1:, :pages] = table[0, :pages]
    batch = (int32(list(range(0, rows * queries + 1, queries))), int32([context] * rows), table)
    return plan, (*(tensor.to(DEVICE) for tensor in batch), rows * queries)


@pytest.mark.parametrize("room", [0, 56 << 20], ids=["overflowing", "roomy"])
@pytest.mark.parametrize("rows", [64, 65])
def test_a_batch_in_slices_is_right(rows, room, monkeypatch):
    monkeypatch.setattr(workspace, "RESULT_BYTES", room)
    sample = Sample(small(2, 1), [*mixed(rows - 1), (0, 0)], Arrangement(pad_offsets="zero"))
    plan = sample.plan(chip=chip_with(3, sample.geometry), tiling=replace(TILING, prefill=48))
    assert shared_tokens(plan)
    assert_right(sample, plan)


@pytest.mark.parametrize("room", [0, 56 << 20], ids=["overflowing", "roomy"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_hundreds_of_rows_get_each_key_once_and_their_own_workspace(room, schedule, monkeypatch):
    monkeypatch.setattr(workspace, "RESULT_BYTES", room)
    sample = Sample(small(4, 2), mixed(300))
    plan = sample.plan(
        chip=chip_with(5, sample.geometry), tiling=replace(TILING, schedule=schedule)
    )
    read = Counter()
    for piece in pieces(plan):
        for kv_head, key in piece.reads:
            page = sample.paging.table[piece.source][key // 16]
            heads = (head for head in piece.heads if head // 2 == kv_head)
            read.update(product(piece.tokens, heads, [page]))
    for row, request in enumerate(sample.requests):
        tokens = range(len(sample.q))[sample.tokens_of(row)] if request.live else ()
        for position, token in enumerate(tokens, request.kv_len - request.q_len):
            pages = sample.paging.table[row][: position // 16 + 1]
            assert all(read[token, head, page] == 1 for head in range(4) for page in pages)
    joined = [task for task in tasks_of(plan) if task.workspace_row >= 0]
    places = [task.workspace_row // 4 + token for task in joined for token in range(task.tokens)]
    assert len(set(places)) == len(places) and max(places) < plan._room
    assert schedule == "automatic" or len(places) == 2 * shared_tokens(plan) > 0


def test_the_lists_do_not_depend_on_how_the_rows_are_sliced():
    sample = Sample(small(), mixed(90))
    one, many = (sample.plan(chip=chip_with(cores, sample.geometry)) for cores in (1, 20))
    assert list(tasks_of(one)) == list(tasks_of(many))


@pytest.mark.parametrize("tokens", [31, 400])
def test_rows_that_claim_the_same_tokens_stay_inside_the_plan(tokens):
    """The memory check is the judge."""
    sample = Sample(small(), [Request(8, 200, (0,) * 12)] * 3 + [(tokens - 24, 400)])
    sample.arguments["cu_seqlens_q"] = int32([0, 8, 0, 31] * 20 + [0]).to(DEVICE)
    sample.arguments["seqused_k"] = sample.arguments["seqused_k"].repeat(20)
    sample.arguments["block_table"] = sample.arguments["block_table"].repeat(20, 1)
    sample.run(plan=sample.plan(max_rows=80, tiling=TILING))


@pytest.mark.parametrize(("rows", "launches"), [(1, 3), (64, 3), (65, 4), (4096, 4)])
def test_a_refresh_takes_four_launches_at_most(rows, launches):
    plan, batch = on_one_prefix(Geometry(32, 8, 128, PAGE, BF16), rows, 1, 0, PAGE)
    assert len(launches_of(lambda: plan.refresh(*batch))) == launches


@interpreted
def test_no_unit_stores_more_than_its_share_of_the_tasks():
    from ascend_attn.interpreter import watch

    class Stores(Traffic):
        def load(self, *access):
            pass

        def store(self, program, tensor, offsets, mask, values):
            super().load(program, tensor, offsets, mask)

    plan, batch = on_one_prefix(Geometry(32, 8, 128, PAGE, BF16), 256, 1, 0, PAGE)
    with watch(stores := Stores(plan.buffers.queues)):
        plan.refresh(*batch)
    assert stores.busiest <= stores.total / 30


def test_a_larger_max_tokens_changes_no_task_and_adds_little_memory():
    geometry = Geometry(32, 8, 128, PAGE, BF16)
    plans = []
    for max_tokens in (8192, 131072):
        plan, batch = on_one_prefix(geometry, 256, 4, 64, 65 * PAGE, max_tokens=max_tokens)
        plan.refresh(*batch)
        assert shared_tokens(plan) == 1024
        plans.append(plan)
    assert list(pieces(plans[0])) == list(pieces(plans[1]))
    assert plans[1].buffers.queues.nbytes <= 2 << 20
    assert plans[1].nbytes - ring_bytes(plans[1]) <= 64 << 20
    assert plans[1].nbytes - plans[0].nbytes <= 16 << 20


@pytest.mark.parametrize("rows", [208, 256])
def test_a_group_too_large_for_the_workspace_shares_as_much_as_fits(rows, each_schedule):
    plan, batch = on_one_prefix(Geometry(64, 8, 128, PAGE, BF16), rows, 4, 64, 65 * PAGE)
    plan.refresh(*batch)
    fits = plan._room // 2 if plan.ring else plan._room - 4 * rows
    assert 400 < shared_tokens(plan) == fits // 4 * 4 < 4 * rows
    assert min(task.tokens for task in tasks_of(plan)) > 1  # none is taken token by token


@interpreted
def test_matching_stops_where_long_rows_part():
    from ascend_attn.interpreter import watch

    plan, batch = on_one_prefix(Geometry(32, 8, 128, PAGE, BF16), 8, 1, 1, 2**20)
    with watch(loads := Traffic(batch[2])):
        plan.refresh(*batch)
    assert 0 < loads.total <= batch[2].nbytes / 8


def test_a_long_prefix_is_shared_up_to_the_first_page_that_differs():
    plan, batch = on_one_prefix(Geometry(8, 1, 128, PAGE, BF16), 3, 1, 1300, 1400 * PAGE)
    plan.refresh(*batch)
    assert [task.keys // PAGE for task in tasks_of(plan) if task.tokens == 3] == [1300]


def test_stale_entries_of_a_short_row_do_not_hide_a_group():
    plan, batch = on_one_prefix(Geometry(8, 1, 128, PAGE, BF16), 5, 1, 64, 65 * PAGE)
    batch[1][0], batch[2][0, 1] = 9, 1000
    plan.refresh(*batch)
    assert shared_tokens(plan) == 4
