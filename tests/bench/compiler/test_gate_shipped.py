"""The kernels that ship pass the compile gate.

By default every third model shape meets one chip, in turn, and the options meet both schedules
in a few combinations. `-m slow` runs every shape and option on every chip.
"""

import contextlib
import itertools
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from ascend_attn.chips import CHIPS
from ascend_attn.examples import documents, prefix_lm, softcap, tree, window
from ascend_attn.launch import intercept
from ascend_attn.layers import spans
from ascend_attn.layers.mask import OPTIONS, Mask
from ascend_attn.tiling import choice
from ascend_attn.tiling.budget import SAFEST
from ascend_attn_bench.compiler import compile_launch
from ascend_attn_bench.compiler.calls import variants_of
from ascend_attn_bench.compiler.program import entries, parse
from ascend_attn_bench.compiler.variant import runtime_arguments, variant_key
from ascend_attn_bench.workloads.batches import long_tailed, prefill, speculation, uniform
from ascend_attn_bench.workloads.inputs import Inputs
from ascend_attn_bench.workloads.models import PRESETS, model_layers
from ascend_attn_bench.workloads.shapes import Deployment, Shape

MODELS = ("qwen3-0.6b", "qwen3-8b", "qwen3-30b-a3b", "qwen3-235b-a22b", "qwen2.5-7b")
MODELS += ("llama-3-8b", "llama-3-70b")
FP8 = torch.float8_e4m3fn


def rank_layers(models, ranks):
    layers = []
    for model, tp in itertools.product(models, ranks):
        with contextlib.suppress(ValueError):  # Qwen2.5's 28 heads do not go into 8 ranks
            layers += model_layers(model, tp=tp)
    return list(dict.fromkeys(layers))


def layer(head_dim=128, heads=8, kv_heads=2, deployment=None, causal=True, **options):
    mask = Mask.of(causal, **{name: options.pop(name) for name in OPTIONS if name in options})
    shape = Shape(heads, kv_heads, head_dim, mask=mask, **options)
    return shape.on_rank(Deployment(**deployment or {}))


RANK_LAYERS = rank_layers(MODELS, (1, 2, 4, 8, 16))
COMBINED = [
    layer(64, window=128, sinks=True, deployment={"dtype": torch.float16, "page_size": 16}),
    layer(80, alibi=True, deployment={"dtype": torch.float32}),
    layer(96, chunk=8192, softcap=50.0, deployment={"kv_dtype": torch.int8, "scales": "channel"}),
    layer(192, v_head_dim=128, cached=False, causal=False, window=512),
    layer(256, deployment={"batch_invariant": True}),
    layer(512),
    layer(512, 128, 1, rope_dim=64),
    layer(128, 32, 2, softcap=50.0),
    layer(64, 24, 8, sinks=True),
]
SINGLE = [
    *(
        layer(size, deployment={"dtype": dtype})
        for size in (64, 80, 96, 128, 192, 256, 512)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
    ),
    *(layer(deployment={"page_size": size}) for size in (16, 32, 48, 64, 256, 544)),
    *(
        layer(deployment={"kv_dtype": kv_dtype, "scales": scales})
        for kv_dtype in (torch.int8, FP8)
        for scales in ("tensor", "head", "channel")
    ),
    *(layer(causal=causal, **{name: 1024}) for causal in (True, False) for name in OPTIONS),
    *(layer(causal=causal, cached=False) for causal in (True, False)),
    *(layer(**option) for option in ({"softcap": 50.0}, {"alibi": True}, {"sinks": True})),
    layer(causal=False),
    *(layer(size) for size in (40, 72, 100, 120)),
    *(layer().with_mods(each) for each in (documents, prefix_lm, softcap, spans, tree, window)),
    Shape(32, 1, 512, rope_dim=64, mask=Mask(shard=(1, 4, 16))).on_rank(Deployment()),
    layer(512, 16, 1, rope_dim=64, deployment={"kv_dtype": FP8}),
    layer(112, 64, 8),
    *(layer(128, *heads, softcap=50.0) for heads in ((48, 4), (12, 1))),
    *(layer(size, 16, 16) for size in (48, 80)),
    layer(192, v_head_dim=128),
    layer(deployment={"batch_invariant": True}),
    layer(512, 16, 1, rope_dim=0),
    layer(512, 16, 1, rope_dim=64, deployment={"batch_invariant": True}),
    *rank_layers([model for model in PRESETS if model not in MODELS], (1, 8)),
]
QUICK = {
    # Other tests compile the first shape too.
    (layer(128, 16, 4), "910B3"),
    (layer(128, 7, 1), "A3"),
    (layer(128, 16, 4), "A5"),
    *((each, "A5") for each in COMBINED[1::2]),
    *((each, "910B3") for each in COMBINED[2::2]),
    (layer(deployment={"kv_dtype": FP8, "scales": "tensor"}), "A5"),
    (layer(100), "910B3"),  # its rows are not aligned, in the output or in the workspace
}


def matrix():
    for each, chip in itertools.product(dict.fromkeys(RANK_LAYERS + COMBINED + SINGLE), CHIPS):
        if each.geometry.kv_dtype != FP8 or CHIPS[chip].fp8:
            marks = () if (each, chip) in QUICK else pytest.mark.slow
            yield pytest.param(each, CHIPS[chip], id=f"{each} on {chip}", marks=marks)


@pytest.mark.parametrize(("each", "chip"), list(matrix()))
def test_every_launch_passes(each, chip):
    launches = variants_of(replace(each, lse=not each.geometry.paged), chip)  # MLA prefill merges
    findings = [
        f"{launch.kernel.__name__}: {finding}"
        for launch in launches
        for finding in compile_launch(launch, chip).findings
    ]
    assert findings == []
    programs = [compile_launch(launch, chip).program for launch in launches]
    assert any("hivm.hir.mmadL1" in program for program in programs)
    for program in programs:  # the name that a profile shows
        assert all("ascend_attn_" in entry.text for entry in entries(parse(program)).values())


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
@pytest.mark.parametrize("each", [RANK_LAYERS[0], *COMBINED], ids=str)
def test_the_calls_that_return_a_log_sum_exp_pass(each, chip):
    for launch in variants_of(replace(each, lse=True), chip):
        assert compile_launch(launch, chip).findings == (), launch.kernel.__name__


@pytest.mark.parametrize(
    "chip", [pytest.param(CHIPS["910B3"], marks=pytest.mark.slow), CHIPS["A5"]], ids=["910B3", "A5"]
)
@pytest.mark.parametrize(
    "each", [layer(), *(pytest.param(x, marks=pytest.mark.slow) for x in COMBINED)], ids=str
)
def test_the_safer_variants_pass_with_less_memory(each, chip, monkeypatch, automatic):
    peaks = []
    for caution in range(SAFEST + 1):
        monkeypatch.setattr(choice, "_ruled_out", defaultdict(lambda level=caution: level))
        compiled = [compile_launch(launch, chip) for launch in variants_of(each, chip)]
        assert [finding for kernel in compiled for finding in kernel.findings] == []
        peaks.append(max(kernel.alive.get("ub", 0) for kernel in compiled))
    assert peaks[-1] <= peaks[0] and peaks[-1] < chip.unified_buffer / 2


def test_the_models_give_nineteen_shapes():
    assert len(RANK_LAYERS) == 19


@pytest.mark.parametrize(
    "batch", [uniform(1, 1), long_tailed(16, 4096), speculation(7, 100), prefill(1024)]
)
def test_the_gate_sees_the_variants_of_any_batch(batch):
    chip, launches = CHIPS["910B3"], []
    with intercept(launches.append):
        inputs = Inputs(layer(), batch)
        inputs.write()
        inputs.attend(inputs.plan(chip=chip))
    assert set(map(variant_key, launches)) == set(map(variant_key, variants_of(layer(), chip)))


def attend(each):
    """The attention kernel's parameters, and how many vector instructions it has."""
    (launch,) = (x for x in variants_of(each, CHIPS["910B3"]) if "attend" in x.kernel.__name__)
    program = parse(compile_launch(launch, CHIPS["910B3"]).program)
    vector = sum(op.name.startswith("hivm.hir.v") for op in program.walk())
    return " ".join(name for name, _ in runtime_arguments(launch)), vector


@pytest.mark.parametrize(
    ("option", "parameter"),
    [
        ({"softcap": 50.0}, "softcap"),
        ({"alibi": True}, "alibi"),
        ({"sinks": True}, "sinks"),
        ({"deployment": {"kv_dtype": torch.int8, "scales": "head"}}, "descale"),
        ({"window": 1024}, None),  # compile-time constants
        ({"chunk": 8192}, None),
    ],
    ids=["softcap", "ALiBi", "sinks", "int8", "window", "chunk"],
)
def test_an_option_that_is_off_has_no_parameter_and_no_instructions(option, parameter, automatic):
    (off_parameters, off), (on_parameters, on) = attend(layer()), attend(layer(**option))
    assert off < on
    if parameter:
        assert parameter in on_parameters
        assert parameter not in off_parameters
