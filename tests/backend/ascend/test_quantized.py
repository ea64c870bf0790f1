"""Quantised caches and weights, loaded by vllm-ascend's own quantisation methods."""

import pytest
import torch

from ascend_attn import reference
from ascend_attn.samples import TOLERANCE, mismatch
from tests.backend.ascend.checkpoints import quantize_linears, save_modelslim
from tests.backend.ascend.engine import POSITIONS, Engine, chip_profile, graphs
from tests.backend.cpu.models import largest_error, prompts, save_model

C8 = {"quantization": "ascend", "kv_cache_dtype": "int8"}


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS)


def c8_tensors(offset=0.0):
    """Coarse scales by layer, different for each channel of K and V, and the same as saved."""
    scales = torch.randint(1, 5, (2, 2, 2, 64)) / 4
    tensors = {}
    for layer, pair in enumerate(scales):
        for kind, scale in zip("kv", pair, strict=True):
            name = f"model.layers.{layer}.self_attn.{kind}_proj.kv_cache"
            tensors[f"{name}_scale"] = scale.flatten().clone()
            tensors[f"{name}_offset"] = torch.full((128,), offset)
    return scales, tensors


def save_c8(folder, offset=0.0):
    scales, tensors = c8_tensors(offset)
    save_modelslim(folder, tensors, dict.fromkeys(tensors, "C8"), kv_cache_type="C8")
    return scales


def to_multiples_of(scales):
    def rounded(layer, kind, x, heads=slice(None)):
        scale = scales[layer, kind, heads, None]
        return (x / scale).round() * scale

    return rounded


def assert_layers_round(engine, rounded):
    """In a prefill, compare each layer of each rank with the reference on its own inputs."""

    def watch(worker):
        def compare(layer, inputs, output):
            q, *kv = (each.float().unflatten(1, (-1, layer.head_size)) for each in inputs)
            heads = slice(worker.rank * layer.num_kv_heads, (worker.rank + 1) * layer.num_kv_heads)
            index = int(layer.layer_name.split(".")[2])
            k, v = (rounded(index, i, x.transpose(0, 1), heads) for i, x in enumerate(kv))
            offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, len(q)]))
            expected = reference.varlen_attention(
                q, k.transpose(0, 1), v.transpose(0, 1), causal=True, **offsets
            )
            worker.faults.append(mismatch("out", output, expected.flatten(1), TOLERANCE[dtype]))

        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        worker.faults, worker.hooks = [], [each.register_forward_hook(compare) for each in layers]

    def faults(worker):
        for hook in worker.hooks:
            hook.remove()
        return worker.faults

    dtype = engine.dtype
    engine.llm.collective_rpc(watch)
    engine.complete(prompts(14), max_tokens=1)
    assert all(rank == [None, None] for rank in engine.llm.collective_rpc(faults))


def assert_only_the_cache_is_rounded(engine, model, rounded):
    """Compare with transformers, whose K (0) and V (1) go through `rounded(layer, kind, x)`."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    assert_layers_round(engine, rounded)
    if engine.dtype != torch.float32:
        return  # a key that rounds to the next code would move the model's output far more

    def attention(module, query, key, value, *args, **kwargs):
        key, value = (rounded(module.layer_idx, *pair) for pair in enumerate((key, value)))
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    answers = engine.complete(prompts(14, 3), max_tokens=3)
    effect_of_rounding = largest_error(model, answers)
    AttentionInterface.register("rounded", attention)
    model.set_attn_implementation("rounded")
    assert largest_error(model, answers) < effect_of_rounding / 20


@pytest.mark.parametrize("ranks", [1, 2])
def test_c8_keeps_our_impl_and_each_rank_takes_its_scales(tmp_path, model, ranks):
    scales = save_c8(tmp_path)
    engine = Engine(tmp_path, **C8, **graphs("FULL_DECODE_ONLY", [2]), tensor_parallel_size=ranks)
    assert_only_the_cache_is_rounded(engine, model, to_multiples_of(scales))


def test_new_c8_scales_take_effect_in_the_next_step(tmp_path, model):
    save_c8(tmp_path)
    engine = Engine(tmp_path, **C8, **graphs("FULL_DECODE_ONLY", [2]))
    load_weights = engine.runner.model.load_weights
    scales, tensors = c8_tensors()
    captured = [each.data_ptr() for layer in engine.layers for each in layer.impl.descales(layer)]
    load_weights((name, each.view(2, 64)) for name, each in tensors.items())
    assert captured == [e.data_ptr() for layer in engine.layers for e in layer.impl.descales(layer)]
    assert_only_the_cache_is_rounded(engine, model, to_multiples_of(scales))

    with pytest.raises(ValueError, match="non-zero KV offsets"):
        load_weights(c8_tensors(offset=1.0)[1].items())
    with pytest.raises(ValueError, match="started with 128 KV scale"):
        load_weights((name, each[:2]) for name, each in tensors.items())


def test_c8_with_offsets_is_refused(tmp_path, model):
    save_c8(tmp_path, offset=3.0)
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.attn has non-zero KV offsets"):
        Engine(tmp_path, **C8)


def test_fp8_where_the_chip_has_it(tmp_path, model, monkeypatch):
    monkeypatch.setenv("ASCEND_ATTN_CHIP", "A5")
    with chip_profile("A5"):
        engine = Engine(tmp_path, kv_cache_dtype="fp8")
    assert_only_the_cache_is_rounded(
        engine, model, lambda layer, kind, x, *_: x.to(torch.float8_e4m3fn).float()
    )


def test_fp8_is_refused_elsewhere(tmp_path, model):
    with pytest.raises(ValueError, match=r"910B3.*unset ASCEND_ATTN_BACKEND"):
        Engine(tmp_path, kv_cache_dtype="fp8_e4m3")  # vllm-ascend itself stops at "fp8"


def test_w8a8_weights_keep_our_attention(tmp_path, model):
    quantize_linears(tmp_path, model, *(f"0.self_attn.{name}_proj" for name in "qkv"))
    engine = Engine(tmp_path, quantization="ascend")
    assert engine.runner.model.model.layers[0].self_attn.qkv_proj.weight.dtype == torch.int8
    assert "takes 2 of 2 layers" in engine.log
    engine.assert_matches(model, prompts(14, 3))
