"""Each detector of the compile gate fires on a kernel with that fault, and on no other."""

import re

import pytest
import torch

from ascend_attn.chips import CHIPS
from ascend_attn.launch import Launch
from ascend_attn_bench.compiler import CompileError, compile_launch, gate
from ascend_attn_bench.compiler.client import run_compiler
from ascend_attn_bench.compiler.findings import (
    ELEMENTWISE,
    IDLE_UNIT,
    NO_OVERLAP,
    OVERFLOW,
    RETRY,
    SCALAR_COPY,
)
from ascend_attn_bench.compiler.variant import runtime_arguments, variant_key
from tests.bench.compiler.sample_kernels import attention, copy, sum_rows

PIPELINES = ["910B3", "A5"]
SKEWED = {"enable_dynamic_cv_pipeline": False}  # the pipeline that A5 falls back to


def kinds(launch, chip):
    return {finding.kind for finding in compile_launch(launch, CHIPS[chip]).findings}


@pytest.mark.parametrize("chip", CHIPS)
def test_a_sound_kernel_passes_and_shows_its_buffers(chip):
    compiled = compile_launch(attention(), CHIPS[chip])
    assert compiled.passed
    assert 0 < compiled.buffers["ub"] <= CHIPS[chip].unified_buffer
    assert compiled.buffers["l1"] >= 2 * 128 * 128 * 2  # a page each of K and V
    assert f'"VECTOR_CORE_COUNT", {CHIPS[chip].vector_cores} ' in compiled.program


@pytest.mark.parametrize("chip", PIPELINES)
@pytest.mark.parametrize("how", ["rows", "rows by slot vector", "scalars"])
def test_whole_rows_and_scalar_code_are_not_element_by_element(chip, how):
    assert kinds(copy(how), chip) == set()


@pytest.mark.parametrize("chip", PIPELINES)
@pytest.mark.parametrize(
    ("launch", "kind"),
    [
        pytest.param(attention(rows=256), OVERFLOW, id="tall tile"),
        pytest.param(attention(fault="gather"), ELEMENTWISE, id="page id per token"),
        pytest.param(copy("scatter"), ELEMENTWISE, id="scatter"),
        pytest.param(copy("strided"), ELEMENTWISE, id="strided row"),
        pytest.param(attention(rows=15), IDLE_UNIT, id="odd rows"),
        pytest.param(attention(enable_auto_bind_sub_block=False), IDLE_UNIT, id="split turned off"),
        pytest.param(attention(fault="while", **SKEWED), NO_OVERLAP, id="while loop"),
    ],
)
def test_each_fault_is_found(chip, launch, kind):
    assert kinds(launch, chip) == {kind}


@pytest.mark.parametrize("chip", PIPELINES)
def test_a_sound_loop_does_not_hide_one_that_lost_its_overlap(chip):
    findings = compile_launch(attention(fault="second loop", **SKEWED), CHIPS[chip]).findings
    assert list(map(str, findings)) == ["no overlap: cube and vector take turns in 1 loop(s)"]


def test_a_buffer_that_fits_once_but_not_twice_fails_though_a_retry_would_compile():
    launch = copy(dim=80 << 10)
    assert kinds(launch, "910B3") == kinds(launch, "A5") == {OVERFLOW}
    retried = compile_launch(launch, CHIPS["910B3"], fall_back=True)
    assert [finding.kind for finding in retried.findings] == [RETRY]
    assert retried.program
    assert retried.buffers == {"ub": 160 << 10}


def test_faults_of_a2_that_a5_does_not_have():
    assert kinds(copy("int64 compare"), "910B3") == {ELEMENTWISE}
    assert kinds(attention(fault="branch"), "910B3") == {NO_OVERLAP}
    for launch in (copy("int64 compare"), attention(fault="branch"), attention(**SKEWED)):
        assert kinds(launch, "A5") == set()


def test_an_overflow_names_the_memory_and_its_size():
    (finding,) = compile_launch(attention(rows=256), CHIPS["910B3"]).findings
    assert finding.detail.startswith("ub needs ")
    assert finding.detail.endswith(" bytes of 196,608")


def test_a_rejected_kernel_names_the_cause_and_leaves_the_gate_working():
    with pytest.raises(CompileError, match=r"(?s)_attend on A3.*no_such_option"):
        compile_launch(attention(no_such_option=1), CHIPS["A3"])
    assert kinds(copy(), "A3") == set()


def test_variants_are_told_apart_as_the_jit_does():
    assert variant_key(attention(pages=(8,))) == variant_key(attention(pages=(3, 5)))
    assert variant_key(attention()) != variant_key(attention(multibuffer=False))
    kernel, grid, (q, cache, *rest), options = attention()
    for changed in (cache._replace(stride=130), cache._replace(k=cache.k.to(torch.float16))):
        launch = Launch(kernel, grid, (q, changed, *rest), options)
        assert variant_key(launch) != variant_key(attention())


def test_tuples_are_flattened_and_constants_dropped():
    names = [name for name, _ in runtime_arguments(attention())]
    assert names[:5] == ["q", "cache.k", "cache.v", "cache.stride", "out"]
    assert names[5:] == ["table", "pages", "items", "width"]


def test_a_store_from_a_loop_carried_buffer_is_a_scalar_copy_until_it_is_aligned():
    (finding,) = compile_launch(sum_rows(), CHIPS["910B3"]).findings
    assert finding.kind == SCALAR_COPY
    assert "1024 of f32" in finding.detail
    assert kinds(sum_rows(aligned=True), "910B3") == set()


@pytest.mark.parametrize("chip", PIPELINES)
def test_hivmc_runs_and_its_failure_is_a_rejection(chip):
    reply = run_compiler(copy(), CHIPS[chip], fall_back=False)
    assert re.search(r"Executing: \S+/bisheng \S+/kernel.ll", reply["log"])  # hivmc's output
    assert gate._judge(reply, copy(), CHIPS[chip]) == ()
    with pytest.raises(CompileError, match=f"_copy on {chip}"):
        gate._judge(reply | {"exit_status": 1}, copy(), CHIPS[chip])
