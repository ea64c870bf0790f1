"""The operations under torch.compile, with fake and meta tensors, and before PyTorch's opcheck."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import ascend_attn
from ascend_attn.examples import relative_bias, softcap, tree
from ascend_attn.samples import Layer, MergeSample, Sample, WriteSample
from tests.kernels.support import DEVICE, latent, layer_options, small

pytestmark = pytest.mark.usefixtures("automatic")
REQUESTS = [(1, 20), (3, 5)]


def with_mods():
    layer = Layer(small(), sinks=True).with_mods(tree)
    return Sample(layer.geometry, REQUESTS, **layer.options())


def int8():
    geometry = small(kv_dtype=torch.int8, window_size=(7, 0), v_head_dim=32)
    return Sample(geometry, REQUESTS, **layer_options(geometry, scales="float", softcap=3.0))


SAMPLES = {
    "mods": with_mods,
    "int8": int8,
    "varlen": lambda: Sample(small(page_size=0), REQUESTS),
    "mla": lambda: Sample(latent(shard=(1, 2, 4)), REQUESTS),
    "merge": lambda: MergeSample(3, 2, 16, torch.float32),
}


@pytest.fixture(params=SAMPLES)
def sample(request):
    torch.compiler.reset()
    return SAMPLES[request.param]()


def call_of(sample):
    return getattr(ascend_attn, sample.operation), sample.tensors, getattr(sample, "arguments", {})


def test_it_compiles_whole(sample):
    operation, tensors, arguments = call_of(sample)
    out = torch.empty_like(sample.expected[0], dtype=torch.float32, device=DEVICE)

    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    def run(*tensors):
        return operation(*tensors, **arguments, out=out, return_softmax_lse=True)[1]

    lse = run(*tensors)
    assert sample.mismatch(out, lse) is None


@pytest.mark.parametrize("kind", ["fake", "meta"])
def test_tensors_without_values_give_the_shapes(sample, kind):
    operation, *call = call_of(sample)
    mode = FakeTensorMode()
    convert = mode.from_tensor if kind == "fake" else lambda tensor: tensor.to("meta")
    tensors, arguments = tree_map_only(torch.Tensor, convert, call)
    results = operation(*tensors, **arguments, return_softmax_lse=True)
    assert [each.shape for each in results] == [each.shape for each in sample.expected]


@pytest.mark.parametrize("name", ["int8", "varlen", "mla", "merge", "write"])
def test_opcheck(name):
    sample = WriteSample(small()) if name == "write" else SAMPLES[name]()
    _, *call = call_of(sample)
    tensors, arguments = tree_map_only(torch.Tensor, torch.nan_to_num, call)  # NaN != NaN
    scales = {n: torch.tensor(v, device=DEVICE) for n, v in arguments.items() if "descale" in n}
    op = getattr(torch.ops.ascend_attn, sample.operation).default
    assert set(torch.library.opcheck(op, tensors, arguments | scales).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("planned", ["inside", "outside"])
def test_a_step_plans_writes_and_attends_in_order(planned, backend):
    sample = Sample(small(), REQUESTS)
    names = "cu_seqlens_q", "seqused_k", "block_table"
    batch = {name: sample.arguments[name] for name in names}
    plan = sample.plan() if planned == "outside" else None
    slots = batch["block_table"][:1, 0] * 16

    def step(q, k_cache, v_cache, lengths):
        given = batch | {"seqused_k": lengths - 1}
        own = ascend_attn.plan_attention(q, k_cache, v_cache, **given, plan=plan)
        ascend_attn.reshape_and_cache(q[:1, :2], q[:1, 2:], k_cache, v_cache, slots)
        return ascend_attn.paged_attention(q, k_cache, v_cache, **given, plan=own)

    expected = step(*(each.clone() for each in sample.tensors), batch["seqused_k"])
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    assert torch.equal(compiled(*sample.tensors, batch["seqused_k"]), expected)


def test_a_gradient_is_refused_only_when_it_is_asked_for():
    sample = with_mods()
    operation, (q, *caches), arguments = call_of(sample)
    compiled = torch.compile(operation, fullgraph=True, backend="aot_eager")
    out = compiled(q.requires_grad_(), *caches, **arguments)
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()


def test_another_function_is_not_taken_for_the_last():
    compiled = torch.compile(ascend_attn.paged_attention, fullgraph=True, backend="eager")
    for module in softcap, relative_bias:
        tensors = relative_bias.sample_tensors(REQUESTS, 4)
        sample = Sample(small(), REQUESTS, score_mod=module.score_mod, mod_tensors=tensors)
        assert sample.mismatch(compiled(*sample.tensors, **sample.arguments)) is None
