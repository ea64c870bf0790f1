"""Each kind of attention, served in graphs, against transformers."""

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.backend.cpu.families import FAMILIES, ONE_HEAD_EACH
from tests.backend.cpu.models import (
    TOLERANCE,
    assert_matches,
    largest_error,
    prompts,
    save_lora,
    save_model,
)
from tests.backend.cpu.server import graphs, serve

QUICK = ("softcap and windows", "sinks", "hybrid")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, id=name, marks=[] if name in QUICK else [pytest.mark.slow])
        for name, family in FAMILIES.items()
    ],
)
def test_family(tmp_path, family):
    model = save_model(tmp_path, family.architecture, **family.config)
    with serve(tmp_path, *graphs(family.mode, family.sizes), *family.options) as server:
        assert f"ascend-attn takes {family.layers}" in server.log
        assert "Captured FULL graphs" in server.log
        assert_matches(server, model, prompts(38, 4))


@pytest.mark.slow
def test_alibi(tmp_path):
    model = save_model(tmp_path, "BloomForCausalLM", **ONE_HEAD_EACH, initializer_range=0.06)
    for block in model.transformer.h:
        block.mlp.gelu_impl = torch.nn.GELU()  # as in vLLM; transformers approximates it
    with serve(tmp_path, *graphs("FULL", [2, 12])) as server:
        assert_matches(server, model, prompts(38, 4))


def attend_in_fp8(module, query, key, value, *args, **kwargs):
    key, value = (tensor.to(torch.float8_e4m3fn).float() for tensor in (key, value))
    return sdpa_attention_forward(module, query, key, value, *args, **kwargs)


@pytest.mark.slow
def test_an_fp8_cache(tmp_path):
    """A key on the edge may round either way, so the bound is a share of what rounding changes."""
    model = save_model(tmp_path, "LlamaForCausalLM")
    options = "--kv-cache-dtype", "fp8", *graphs("FULL", [2, 12])
    with serve(tmp_path, *options, ASCEND_ATTN_CHIP="A5") as server:
        choices = server.complete(prompts(20, 4), max_tokens=4)
    rounding = largest_error(model, choices)
    AttentionInterface.register("fp8_cache", attend_in_fp8)
    model.set_attn_implementation("fp8_cache")
    assert largest_error(model, choices) < rounding / 20


@pytest.mark.slow
def test_lora(tmp_path):
    model = save_model(tmp_path, "LlamaForCausalLM")
    adapted = save_lora(tmp_path / "adapter", model)
    options = "--enable-lora", "--lora-modules", f"adapted={tmp_path / 'adapter'}"
    with serve(tmp_path, *options) as server:
        assert (
            largest_error(adapted, server.complete(prompts(38, 4), 4, model="adapted")) < TOLERANCE
        )
        assert_matches(server, model, prompts(38, 4))
