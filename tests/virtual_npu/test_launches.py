"""Every kernel and every form of call goes through triton-ascend's JIT, compiler and launcher."""

import os

import pytest
import torch

from ascend_attn import Geometry, paged_attention, selfcheck
from ascend_attn.chips import current_chip
from ascend_attn.examples import documents, relative_bias
from ascend_attn.launch import intercept
from ascend_attn.samples import Arrangement, Layer, MergeSample, Request, Sample, WriteSample
from ascend_attn.tiling import choice
from ascend_attn_bench.compiler.program import parse, workspace_bytes
from tests.virtual_npu import runtime

# isort: split
import triton
import triton.language as tl

BF16 = torch.bfloat16
PLAIN = Geometry(4, 2, 64, 128, BF16)  # the layer that the other tests of this directory compile
REQUESTS = [(1, 300), (3, 70), (130, 140), (0, 0)]
PLANNER = {f"ascend_attn_plan_{name}" for name in ("prefixes", "tasks", "portions")}
both_compilers = pytest.mark.parametrize("chip", ["910B3", "A5"])


def assert_matches_reference(sample, **arguments):
    result = sample.run(**arguments)
    result = result if isinstance(result, tuple) else (result,)
    assert result[0].device.type == "npu"
    mismatch = sample.mismatch(*result)
    assert mismatch is None, mismatch


@both_compilers
def test_paged_attention_with_a_shared_prefix(chip):
    assert current_chip().name == chip
    shared = [Request(1, 640 + suffix, (0,) * 5) for suffix in (1, 2, 9, 15)]
    assert_matches_reference(Sample(PLAIN, REQUESTS + shared, Arrangement(pad_tokens=3)))
    assert set(runtime.run_counts) == PLANNER | {"ascend_attn_attend", "ascend_attn_join"}


@both_compilers
def test_a_prefill_with_unaligned_rows_at_the_end_of_q(chip):
    """Its last tile overhangs q and the output, and uses block pointers instead of sliding back."""
    sample = Sample(Geometry(4, 2, 72, 128, BF16), [(1, 300), (130, 900)])
    assert not sample.plan().constants.tiles[-1].slides
    assert_matches_reference(sample, return_softmax_lse=True)


@pytest.mark.parametrize("chip", ["A3", "A5"])
def test_every_built_in_option_in_one_call(chip):
    geometry = Geometry(4, 2, 64, 128, BF16, torch.int8, window_size=(100, 0))
    options = Layer(geometry, softcap=100.0, sinks=True, scales=("float", "channel")).options()
    slopes = torch.linspace(0.01, 0.2, 16).view(len(REQUESTS), 4)
    sample = Sample(geometry, REQUESTS, Arrangement(layout="HND"), alibi_slopes=slopes, **options)
    assert_matches_reference(sample, return_softmax_lse=True)


@both_compilers
def test_varlen_attention_with_user_functions(chip):
    """The reference runs these functions on the device too, in kernels of its own."""
    layer = Layer(Geometry(2, 2, 64, 0, torch.float16), alibi=True).with_mods(documents)
    assert_matches_reference(Sample(layer.geometry, [(140, 140), (9, 9)], **layer.options()))


@pytest.mark.parametrize("chip", ["A5"])
def test_a_score_function_that_reads_a_tensor(chip):
    layer = Layer(PLAIN).with_mods(relative_bias)
    assert_matches_reference(Sample(layer.geometry, REQUESTS, **layer.options()))


@pytest.mark.parametrize(("chip", "kv_dtype"), [("A3", BF16), ("A5", torch.float8_e4m3fn)])
def test_mla_on_a_shard(chip, kv_dtype):
    latent = {"latent": True, "rope_dim": 32, "shard": (1, 2, 16)}
    geometry = Geometry(4, 1, 128, 128, BF16, kv_dtype, **latent)
    sample = Sample(geometry, REQUESTS, **Layer(geometry, scales=("tensor",) * 2).options())
    assert_matches_reference(sample, return_softmax_lse=True)


@both_compilers
def test_each_form_of_the_cache_write_and_the_merge(chip):
    quantized = Geometry(4, 2, 64, 128, BF16, torch.int8)
    forms = [("float", "tensor"), ("head", "channel")]
    for layer in (Layer(PLAIN), *(Layer(quantized, scales=scales) for scales in forms)):
        for slot_dtype in (torch.int32, torch.int64):
            sample = WriteSample(layer.geometry, slot_dtype=slot_dtype, **layer.descales())
            sample.run()
            assert sample.mismatch() is None
    for running_total in (False, True):
        sample = MergeSample(9, 4, 64, BF16, running_total=running_total)
        assert sample.mismatch(*sample.run(return_softmax_lse=True)) is None
        assert sample.mismatch(sample.run()) is None
    assert runtime.run_counts == {"ascend_attn_write": 6, "ascend_attn_merge": 4}


def corrupt_pipelined_program(program):
    """Only the automatic schedule uses the compiler's workspace."""
    if workspace_bytes(parse(program)):
        return program
    return program.replace('"hivm.hir.vexp"', '"hivm.hir.vabs"')


def test_the_self_check_falls_back_from_a_binary_that_computes_wrong_values():
    layer, messages = Layer(PLAIN), []
    runtime.program_edits["ascend_attn_attend"] = corrupt_pipelined_program
    launcher_bytes = selfcheck.prepare([layer], "npu", True, messages.append)

    (message,) = messages
    assert "safer variant of attention" in message and "values differ" in message
    assert choice.variant_for(PLAIN, current_chip()).tiling.schedule == "automatic"
    assert launcher_bytes == max(runtime.workspace_sizes) > 0
    assert_matches_reference(Sample(PLAIN, REQUESTS))


@triton.jit
def scale_by_request(score, request, head, query, key, tensors):
    return score * tl.exp(-request.to(tl.float32))  # the exponential of a scalar


def test_a_function_whose_value_would_pass_between_units_with_no_flag_is_refused():
    sample = Sample(Geometry(2, 2, 64, 0, BF16), [(9, 9)], score_mod=scale_by_request)
    with pytest.raises(ValueError, match="set ASCEND_ATTN_SCHEDULE=automatic"):
        sample.run()
    assert "ascend_attn_attend" not in runtime.launch_counts


def test_tensors_on_other_devices_are_refused_or_not_launched():
    sample = Sample(PLAIN, REQUESTS)
    plan, launch_count, launches = sample.plan(), runtime.launch_counts.total(), []
    host_tensors = [tensor.cpu() for tensor in sample.tensors]
    with pytest.raises(ValueError, match="k_cache must be on npu:0, got cpu"):
        paged_attention(sample.q, *host_tensors[1:], **sample.arguments)
    with pytest.raises(ValueError, match="the plan is on npu:0, but q is on cpu"):
        paged_attention(*host_tensors, **sample.arguments, plan=plan)
    with intercept(launches.append):
        paged_attention(
            *(tensor.to("meta") for tensor in sample.tensors), **sample.arguments, plan=plan
        )
    assert [(launch.run(), launch.launcher_bytes()) for launch in launches] == [(None, 0)] * 2
    assert runtime.launch_counts.total() == launch_count


def test_npu_device_limit_sets_the_core_count():
    os.environ["NPU_DEVICE_LIMIT"] = "10,20"
    assert (current_chip().name, current_chip().cores) == ("910B3", 10)
    sample = WriteSample(PLAIN)
    sample.run()
    assert sample.mismatch() is None
