"""A FAKQuant checkpoint on A5, whose latent cache is FP8."""

import torch

from ascend_attn import reference
from ascend_attn.samples import TOLERANCE, mismatch
from tests.backend.ascend.checkpoints import save_modelslim
from tests.backend.ascend.engine import Engine, chip_profile
from tests.backend.cpu.deepseek import save_deepseek
from tests.backend.cpu.models import prompts

ASKING_FOR_THE_CHIP = (
    "platform",
    "attention.mla_v1",
    "quantization.utils",
    "quantization.configs.modelslim_config",
    "quantization.methods.kv_cache.kv_c8",
)


def save_fa_quant(folder):
    model, tensors = save_deepseek(folder, num_hidden_layers=1), {}
    for part, heads in ("q", 4), ("k", 1), ("v", 1):
        name = f"model.layers.0.self_attn.fa_{part}"
        tensors[f"{name}.scale"] = torch.full((heads, 1), 0.25)
        tensors[f"{name}.offset"] = torch.zeros(heads, 1, dtype=torch.int8)
    save_modelslim(folder, tensors, dict.fromkeys(tensors, "FAKQuant"), fa_quant_type="FAKQuant")
    return model


def test_decode_and_cached_context(tmp_path, monkeypatch):
    """All steps are vllm-ascend's, but for its fused projections, which need MXFP8 weights."""
    from vllm_ascend.attention import mla_v1

    from ascend_attn_vllm.ascend.mla import MlaImpl

    Engine.dtype = torch.bfloat16  # the cache's layout assumes it
    model = save_fa_quant(tmp_path)
    monkeypatch.setenv("ASCEND_ATTN_CHIP", "A5")
    monkeypatch.setattr(mla_v1, "MLAPO_MAX_SUPPORTED_TOKENS", 0)
    monkeypatch.setattr(
        MlaImpl, "_process_weights_for_fused", lambda impl, _: impl._load_fa_quant_scales()
    )
    with chip_profile("A5", *ASKING_FOR_THE_CHIP):
        engine = Engine(tmp_path, quantization="ascend", kv_cache_dtype="fp8")
    faults, decode = [], MlaImpl._forward_decode

    def checked(impl, inputs, block_size, step):
        """By the rule of CANN's operator: both scales on the scores, the cache's on the output."""
        assert inputs.ql_nope.dtype == inputs.k_nope.dtype == torch.float8_e4m3fn
        scale = inputs.dequant_scale_q_nope[..., None] * 0.25
        queries = inputs.ql_nope.float() * scale, inputs.q_pe.float() * scale
        caches = inputs.k_nope.float(), inputs.k_pe
        latent = reference.mla_attention(*queries, *caches, **step.batch, softmax_scale=impl.scale)
        expected = impl._v_up_proj_batch_major(latent * 0.25)
        actual = decode(impl, inputs, block_size, step)
        size = expected.abs().max()
        faults.append(mismatch("out", actual / size, expected / size, TOLERANCE[torch.bfloat16]))
        return actual

    def round_the_first_step(module, inputs, latent):
        latent[..., :96, :] = (latent[..., :96, :] * 4).to(torch.float8_e4m3fn).float() / 4

    monkeypatch.setattr(MlaImpl, "_forward_decode", checked)
    engine.complete(prompts(9), max_tokens=3)
    assert faults == [None] * 2
    model.model.layers[0].self_attn.kv_a_layernorm.register_forward_hook(round_the_first_step)
    engine.assert_matches(model, prompts(110, seed=1), max_tokens=1)
