"""Bad shapes, types, devices and options raise an error that quotes them, before any launch."""

import inspect
import re
from contextlib import contextmanager

import pytest
import torch

import ascend_attn
from ascend_attn import Geometry, Plan
from ascend_attn.chips import CHIPS, chip_named
from ascend_attn.launch import intercept
from ascend_attn.samples import MergeSample, Sample, WriteSample
from tests.kernels.support import BF16, DEVICE, FP8, FP32, latent, small

BATCH = [(1, 40), (4, 20)]
SAMPLES = {
    "paged": lambda: Sample(small(), BATCH),
    "int8": lambda: Sample(small(kv_dtype=torch.int8), BATCH),
    "mla": lambda: Sample(latent(), BATCH),
    "varlen": lambda: Sample(small(page_size=0), BATCH),
    "write": lambda: WriteSample(small(), [3, 4, 9]),
    "merge": lambda: MergeSample(5, 4, 16, FP32),
}


def zeros(*shape, dtype=FP32):
    return lambda old: torch.zeros(shape, dtype=dtype, device=DEVICE)


def every_other(old):
    return old.repeat_interleave(2, -1)[..., ::2]


def given(value):
    return lambda old: value


# The sample, the argument, how it is spoilt, and what the message must say.
BAD = [
    ("paged", "q", lambda q: q[0], "got shape (4, 16)"),
    ("paged", "q", zeros(5, 3, 16), "got 3 and 2"),
    ("paged", "q", zeros(5, 4, 32), "got (7, 16, 2, 16)"),
    ("paged", "q", zeros(5, 4, 0), "from 1 to 512, got 0"),
    ("paged", "q", zeros(5, 4, 528), "got 528"),
    ("paged", "q", zeros(5, 4, 16, dtype=torch.int32), "got torch.int32"),
    ("paged", "q", every_other, "got strides (128, 32, 2)"),
    ("paged", "k_cache", lambda k: k.to(BF16), "got torch.bfloat16"),
    ("paged", "k_cache", lambda k: k[:, :8], "got 8"),
    ("paged", "k_cache", lambda k: k[:0], "(0, 16, 2, 16)"),
    ("paged", "k_cache", every_other, "last stride of k_cache"),
    ("paged", "v_cache", lambda v: v[:-1], "got (6, 16, 2, 16)"),
    ("paged", "v_cache", lambda v: v.to(BF16), "got torch.bfloat16"),
    ("paged", "cu_seqlens_q", lambda offsets: offsets.long(), "got torch.int64"),
    ("paged", "cu_seqlens_q", lambda offsets: offsets[:2], "needs 3 entries"),
    ("paged", "cu_seqlens_q", given([0, 1, 5]), "got list"),
    ("paged", "seqused_k", every_other, "got strides (2,)"),
    ("paged", "seqused_k", lambda lengths: lengths.float(), "got torch.float32"),
    ("paged", "block_table", lambda table: table[:1], "got shape (1, 3)"),
    ("paged", "block_table", lambda table: table.long(), "got torch.int64"),
    ("paged", "block_table", every_other, "last stride of block_table"),
    ("paged", "block_table", given(None), "got NoneType"),
    ("paged", "out", zeros(4, 4, 16), "got (4, 4, 16)"),
    ("paged", "out", zeros(5, 4, 16, dtype=BF16), "got torch.bfloat16"),
    ("paged", "out", lambda _: zeros(1, 4, 16)(None).expand(5, 4, 16), "got strides (0, 16, 1)"),
    ("paged", "softmax_scale", given(float("nan")), "got nan"),
    ("paged", "softcap", given(-1.0), "got -1.0"),
    ("paged", "window_size", given((-2, 0)), "got (-2, 0)"),
    ("paged", "window_size", given(128), "got 128"),
    ("paged", "attention_chunk", given(-4), "got -4"),
    ("paged", "alibi_slopes", zeros(2), "got (2,)"),
    ("paged", "sinks", zeros(4, dtype=torch.int32), "got torch.int32"),
    ("paged", "softcap", given(1e39), "that float32 can hold, got 1e+39"),
    ("paged", "attention_chunk", given(2.5), "whole number, got 2.5"),
    ("paged", "attention_chunk", given(torch.tensor(16)), "whole number, got tensor(16"),
    ("paged", "k_descale", given(0.5), "the cache is torch.float32"),
    ("int8", "k_descale", given(None), "needs k_descale"),
    ("int8", "v_descale", given(0.0), "got 0.0"),
    ("int8", "v_descale", zeros(3), "got (3,)"),
    ("int8", "v_descale", zeros(2, dtype=torch.int32), "got torch.int32"),
    ("mla", "q_pe", lambda q: q[:4], "got (4, 4, 16)"),
    ("mla", "kv_cache", zeros(7, 16, 2, 32), "got (7, 16, 2, 32)"),
    ("mla", "pe_cache", lambda cache: cache[:3], "got (3, 16, 1, 16)"),
    ("mla", "softmax_scale", given(None), "got None"),
    ("varlen", "v", lambda v: v[:9], "got (9, 2, 16)"),
    ("varlen", "cu_seqlens_k", lambda offsets: offsets.long(), "got torch.int64"),
    ("write", "value", lambda value: value[:2], "got (2, 2, 16)"),
    ("write", "key", lambda key: key.to(BF16), "got torch.float32"),
    ("write", "k_cache", lambda cache: cache[:, :, :1], "got (4, 16, 1, 16)"),
    (
        "write",
        "v_cache",
        lambda cache: cache[:1].expand(4, 16, 2, 16),
        "got strides (0, 32, 16, 1)",
    ),
    ("write", "slot_mapping", lambda slots: slots.repeat(2), "has 6 slots"),
    ("write", "slot_mapping", lambda slots: slots.float(), "got torch.float32"),
    ("merge", "lse_a", lambda lse: lse.T, "got (5, 4)"),
    ("merge", "out_b", lambda out: out.double(), "got torch.float64"),
    ("merge", "out_a", lambda out: out.to(BF16), "out_b must be torch.bfloat16, got torch.float32"),
]


@contextmanager
def refused(words):
    launches = []
    with intercept(launches.append), pytest.raises(ValueError, match=re.escape(words)):
        yield
    assert not launches


@pytest.mark.parametrize(
    ("kind", "name", "spoil", "words"), BAD, ids=[f"{b[0]} {b[1]}: {b[3]}" for b in BAD]
)
def test_a_bad_argument(kind, name, spoil, words):
    sample = SAMPLES[kind]()
    operation = getattr(ascend_attn, sample.operation)
    call = inspect.signature(operation).bind(*sample.tensors, **getattr(sample, "arguments", {}))
    call.apply_defaults()
    given = call.arguments if name in call.signature.parameters else call.arguments["mask"]
    given[name] = spoil(given.get(name))
    with refused(words):
        operation(*call.args, **call.kwargs)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a second device")
@pytest.mark.parametrize("name", ["cu_seqlens_q", "seqused_k", "block_table"])
def test_an_argument_left_on_the_host(name):
    sample = SAMPLES["paged"]()
    with refused("got cpu"):
        sample.run(**{name: sample.arguments[name].cpu()})


def test_a_device_that_the_kernels_do_not_run_on():
    with refused("got device xla"):
        Plan(small(), max_rows=1, max_tokens=1, device="xla")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (small(8), "q_heads=8 but the call has 4"),
        (small(page_size=32), "page_size=32 but the call has 16"),
        (small(window_size=(9, 0)), "window_size=(9, -1) but the call has (-1, -1)"),
        (small(batch_invariant=True), "batch_invariant=True but the call has False"),
    ],
)
def test_a_plan_for_another_geometry(other, words):
    plan, sample = Sample(other, BATCH).plan(), SAMPLES["paged"]()
    with refused(words):
        sample.run(plan=plan)


def test_a_plan_that_does_not_fit_the_batch():
    sample = SAMPLES["paged"]()
    plan, larger = sample.plan(), Sample(small(), [(1, 90), (5, 20)]).plan()
    with refused("refresh it first"):
        sample.run(plan=Plan(small(), max_rows=2, max_tokens=5, device=DEVICE))
    with refused("for 6 tokens, but q has 5"):
        sample.run(plan=larger)
    with refused("got shape (2, 2)"):
        sample.run(plan=plan, block_table=sample.arguments["block_table"][:, :2])
    with refused("up to 2 rows and 5 tokens, got 3 and 3"):
        Sample(small(), [(1, 9)] * 3).refresh(plan)
    with refused("up to 2 rows and 5 tokens, got 1 and 6"):
        Sample(small(), [(6, 9)]).refresh(plan)


def test_fp8_on_a_chip_without_it():
    with refused("910B3 has no FP8"):
        Plan(
            Geometry(4, 2, 64, 128, BF16, FP8),
            max_rows=1,
            max_tokens=1,
            device=DEVICE,
            chip=CHIPS["910B3"],
        )


def test_a_chip_is_found_in_any_letter_case_or_refused():
    assert chip_named(" a5 ") is CHIPS["A5"]
    with refused("unknown chip '310P': choose one of 910B2"):
        chip_named("310P")
