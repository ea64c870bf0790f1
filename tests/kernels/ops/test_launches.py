"""What the host does for a call: few launches, fixed by shapes alone, and no read of the device."""

import math
import subprocess
import sys

import pytest
import torch

import ascend_attn
from ascend_attn import Geometry, Plan, paged_attention, plan_attention, reshape_and_cache
from ascend_attn.chips import CHIPS, current_chip
from ascend_attn.planning.workspace import new_workspace
from ascend_attn.samples import (
    Arrangement,
    MergeSample,
    Request,
    Sample,
    WriteSample,
)
from tests.kernels.memory_check import named_tensors
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP32,
    assert_right,
    latent,
    launches_of,
    layer_options,
    ring_bytes,
    small,
)
from tests.peak_memory import PeakMemory

KINDS = {"paged": small(), "mla": latent(), "varlen": small(page_size=0)}


def frozen(value):
    """What a graph keeps of an argument, but for a tensor's address."""
    if isinstance(value, torch.Tensor):
        return value.dtype
    return tuple(map(frozen, value)) if isinstance(value, tuple) else value


def test_a_layer_takes_three_launches_for_any_mix():
    sample, write = Sample(small(), [(1, 40), (3, 20), (150, 150)]), WriteSample(small())
    plan = sample.plan()
    assert len(launches_of(write.run) + launches_of(lambda: sample.run(plan=plan))) <= 3


@pytest.mark.parametrize("kind", KINDS)
def test_grids_and_scalars_do_not_depend_on_the_batch(kind):
    def launches(requests):
        padded = [*requests, *[(0, 0)] * (4 - len(requests))]
        tokens = sum(request[0] for request in requests)
        sample = Sample(KINDS[kind], padded, Arrangement(pad_tokens=160 - tokens))
        sample.k, sample.v = (t.new_empty(500, *t.shape[1:]) for t in (sample.k, sample.v))
        if kind != "varlen":
            sample.arguments["block_table"] = torch.zeros(4, 20, dtype=torch.int32, device=DEVICE)
        return [(each.kernel, each.grid, frozen(each.args)) for each in launches_of(sample.run)]

    decode = launches([(1, 30)] * 4)
    assert decode == launches([(160, 160)]) == launches([(3, 300), (1, 1), (50, 70)])


@pytest.mark.parametrize(
    "build",
    [
        lambda: Sample(
            small(kv_dtype=torch.int8), [(1, 9)], **layer_options(small(), alibi=True, sinks=0)
        ),
        lambda: Sample(small(kv_dtype=torch.int8), [(1, 9)], k_descale=torch.tensor(0.1)),
        lambda: Sample(latent(), [Request(1, 40, (0, 0))] * 2),
        lambda: Sample(small(page_size=0), [(5, 5)]),
        lambda: WriteSample(small(kv_dtype=torch.int8)),
        lambda: MergeSample(3, 2, 16, FP32),
    ],
    ids=["paged", "one scale", "mla", "varlen", "write", "merge"],
)
def test_no_call_reads_a_device_value(build):
    """Meta tensors have no values, so any read of one raises."""

    def meta(value):
        return value.to("meta") if isinstance(value, torch.Tensor) else value

    sample = build()
    operation = getattr(ascend_attn, sample.operation)
    arguments = {name: meta(value) for name, value in getattr(sample, "arguments", {}).items()}
    assert launches_of(lambda: operation(*map(meta, sample.tensors), **arguments))


@pytest.mark.parametrize("tokens", [1, 70_000, 2**20])
def test_no_grid_grows_past_the_chips_limit(tokens):
    def empty(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, cache, rows = empty(tokens, 8, 128), empty(40_000, 128, 8, 128), min(tokens, 4096)
    batch = {
        "cu_seqlens_q": empty(rows + 1, dtype=torch.int32),
        "seqused_k": empty(rows, dtype=torch.int32),
        "block_table": empty(rows, 8192, dtype=torch.int32),
    }

    def step():
        reshape_and_cache(q, q, cache, cache, empty(tokens, dtype=torch.int32))
        paged_attention(q, cache, cache, **batch)
        lse = empty(8, tokens, dtype=FP32)
        ascend_attn.merge_attn_states(q, lse, q, lse)

    assert (
        max(math.prod(launch.grid) for launch in launches_of(step)) <= current_chip().vector_cores
    )


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("heads", [(64, 4), (16, 1), (4, 1)], ids=["TP1", "TP4", "TP16"])
def test_128_mib_serve_qwen3_235b_and_64_without_the_ring(heads, chip):
    """A plan is not told the context length, so its size cannot depend on it."""
    geometry = Geometry(*heads, 128, 128, BF16)
    plan = Plan(geometry, max_rows=512, max_tokens=16384, device="meta", chip=CHIPS[chip])
    assert plan.nbytes <= 128 << 20 and 0 < plan.nbytes - ring_bytes(plan) <= 64 << 20


def test_a_refresh_and_a_call_allocate_nothing():
    sample = Sample(small(), [(1, 40), (3, 20)])
    plan, out = sample.plan(), torch.empty_like(sample.q)
    held = {tensor.untyped_storage().data_ptr() for tensor in (out, *sample.tensors)}
    held |= {
        t.untyped_storage().data_ptr()
        for _, t in named_tensors("", tuple(sample.arguments.values()))
    }

    def storages():
        launches = launches_of(lambda: sample.run(plan=sample.refresh(plan), out=out))
        tensors = [tensor for each in launches for _, tensor in named_tensors("", each.args)]
        return {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}

    first, second = storages(), storages()
    assert first.keys() == second.keys()
    assert sum(s.nbytes() for address, s in first.items() if address not in held) <= plan.nbytes


def test_plan_attention_makes_a_plan_and_refreshes_it_in_place():
    def planned(sample, **rest):
        batch = {n: sample.arguments[n] for n in ("cu_seqlens_q", "seqused_k", "block_table")}
        return plan_attention(*sample.tensors, **batch, window_size=(20, 0), **rest)

    geometry = small(window_size=(20, 0))
    first, second = Sample(geometry, [(1, 40), (3, 20)]), Sample(geometry, [(2, 5), (2, 90)])
    plan = planned(first)
    assert_right(first, plan)
    assert planned(second, plan=plan) is plan
    assert_right(second, plan)


def test_varlen_attention_reads_the_callers_keys_and_values_in_place():
    sample = Sample(small(page_size=0), [(5, 300), (3, 7)], Arrangement("fused"))
    plan, out = sample.plan(), torch.empty_like(sample.q)
    with PeakMemory() as memory:
        attention, _ = launches_of(lambda: sample.run(plan=plan, out=out))
    given = dict(zip(attention.kernel.arg_names, attention.args, strict=True))
    assert given["k"] is sample.k and given["v"] is sample.v
    assert memory.peak == 0


def test_plans_may_share_one_workspace():
    samples = [Sample(geometry, [(1, 400), (3, 20), (150, 300)]) for geometry in KINDS.values()]
    workspace = new_workspace(DEVICE)
    plans = [sample.plan(workspace=workspace) for sample in samples]
    for sample, plan in zip(samples, plans, strict=True):
        scratch = (plan.buffers.partial, plan.buffers.partial_lse, *(plan.ring or ()))
        storages = {part.untyped_storage().data_ptr() for part in scratch if part is not None}
        assert storages == {workspace.data_ptr()}
        assert_right(sample, plan)


def test_the_manuals_modules_need_only_a_plain_import():
    names = "validate.validate_paged, pieces.pieces, samples.Sample, selfcheck.check"
    script = "import ascend_attn as a; a." + names.replace(", ", ", a.")
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not hasattr(ascend_attn, "no_such_module")
