"""MLA with CANN's prolog operators, which vllm-ascend selects at the sizes of real models.

`npu_mla_prolog_v3` serves prefill and decode on every chip, on a cache whose pages hold the latents
and then the rotary keys. MLAPO serves decode where a KV connector needs two separate caches.
"""

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_attn import reference
from ascend_attn.samples import TOLERANCE, mismatch
from tests.backend.ascend.checkpoints import quantize_linears
from tests.backend.ascend.defaults import install_runtime, start_engine
from tests.backend.ascend.engine import one_by_one, speculation
from tests.backend.ascend.test_fp8_latent import save_fa_quant
from tests.backend.ascend.wheel import record_compiled_operators
from tests.backend.cpu.deepseek import save_deepseek
from tests.backend.cpu.models import prompts

HIDDEN_SIZE = 1024  # the smallest that vllm-ascend gives to npu_mla_prolog_v3
SIZES = {
    "hidden_size": HIDDEN_SIZE,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "initializer_range": 0.04,
    "num_hidden_layers": 1,
}
PREPROCESSORS = {
    "prolog": "mla_preprocess_prolog_v3",
    "MLAPO": "mla_preprocess_only_decode",
    "PCP prolog": "_pcp_preprocess_decode_prolog",
    "unfused": "_mla_preprocess",
}


def save_checkpoint(directory, head_count=4, quantization=None):
    heads = {"num_attention_heads": head_count, "num_key_value_heads": head_count}
    model = save_deepseek(directory, **SIZES, **heads)
    if quantization:
        quantize_linears(directory, model, "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")
    return model


def record_preprocessors():
    """Record each (preprocessor, phase) that a worker runs, for `get_preprocessors`."""
    from vllm_ascend.attention.mla_v1 import AscendMLAImpl

    def wrap_method(label, method):
        def record_call(*args):
            decode, prefill, *_ = results = method(*args)
            phases = {"decode": decode, "prefill": prefill}
            AscendMLAImpl.calls |= {(label, phase) for phase, inputs in phases.items() if inputs}
            return results

        return record_call

    AscendMLAImpl.calls = set()
    for label, name in PREPROCESSORS.items():
        setattr(AscendMLAImpl, name, wrap_method(label, getattr(AscendMLAImpl, name)))


def get_preprocessors(worker):
    from vllm_ascend.attention.mla_v1 import AscendMLAImpl

    return AscendMLAImpl.calls


PROLOG_ONLY = {("prolog", "prefill"), ("prolog", "decode")}


@pytest.mark.parametrize(
    ("family", "head_count", "quantization"),
    [
        ("A2", 4, None),
        ("A3", 4, "ascend"),
        ("A5", 12, None),  # padded to 16 for the prolog, and a head count of stock's FlashMLA
    ],
)
def test_prolog_with_cached_context_and_decode_graphs(
    tmp_path, torch_npu_package, family, head_count, quantization
):
    import torch_npu

    install_runtime(torch_npu_package, family)
    model = save_checkpoint(tmp_path, head_count, quantization)
    graphs = record_compiled_operators()
    record_preprocessors()
    del torch_npu.npu_gather_pa_kv_cache  # the strided reader must gather the context

    engine = start_engine(tmp_path, quantization=quantization)

    assert len(graphs) == 2
    latent_cache, rope_cache = engine.layers[0].kv_cache
    assert latent_cache.stride(0) == rope_cache.stride(0) == 128 * (512 + 64)
    engine.assert_matches(model, prompts(4, 127, 9))
    assert engine.replays >= 2
    assert engine.on_each_rank(get_preprocessors) == [PROLOG_ONLY]


def stub_connector(name, role):
    """Return the config of a connector with this name that transfers nothing."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

    ExampleConnector.save_kv_layer = lambda *_, **__: None
    KVConnectorFactory.get_connector_class = lambda *_, **__: ExampleConnector
    storage = {"shared_storage_path": "."}
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": storage}


def test_mlapo_on_a_decode_node_that_frees_its_projection_weights(tmp_path, torch_npu_package):
    """A2 and A3 use MLAPO only here, and with W8A8. A prompt of 1 token runs as a decode."""
    install_runtime(torch_npu_package)
    model = save_checkpoint(tmp_path, quantization="ascend")
    record_preprocessors()
    connector = stub_connector("MooncakeConnectorV1", "kv_consumer")

    engine = start_engine(tmp_path, quantization="ascend", kv_transfer_config=connector)

    assert engine.layers[0].impl.q_proj.weight is None
    engine.assert_matches(model, prompts(1, 1, 1), max_tokens=5)
    assert engine.replays >= 4
    assert engine.on_each_rank(get_preprocessors) == [{("MLAPO", "decode")}]


def test_mlapo_with_padded_heads_on_a5(tmp_path, torch_npu_package):
    install_runtime(torch_npu_package, "A5")
    model = save_checkpoint(tmp_path, head_count=6)
    record_preprocessors()
    connector = stub_connector("MooncakeConnectorV1", "kv_producer")

    engine = start_engine(tmp_path, kv_transfer_config=connector)

    engine.assert_matches(model, prompts(4, 20, 9))
    assert engine.replays == 3
    assert engine.on_each_rank(get_preprocessors) == [{("unfused", "prefill"), ("MLAPO", "decode")}]


def test_mlapo_with_an_fp8_cache_on_a5(tmp_path, torch_npu_package):
    """FP8 queries are too coarse to compare logits, so this compares the last replay's decode."""
    from ascend_attn_vllm.ascend.mla import MlaImpl

    install_runtime(torch_npu_package, "A5")
    save_fa_quant(tmp_path)
    record_preprocessors()
    captured, forward_decode = [], MlaImpl._forward_decode

    def record_tensors(impl, inputs, block_size, step):
        output = forward_decode(impl, inputs, block_size, step)
        if torch.npu.is_current_stream_capturing() and len(output) == 2:
            captured.append((impl, inputs, step, output))
        return output

    MlaImpl._forward_decode = record_tensors
    engine = start_engine(tmp_path, quantization="ascend", kv_cache_dtype="fp8")
    engine.complete(prompts(20, 9), max_tokens=3)

    assert engine.on_each_rank(get_preprocessors) == [{("unfused", "prefill"), ("MLAPO", "decode")}]
    [(impl, inputs, step, output)] = captured
    assert inputs.ql_nope.dtype == inputs.k_nope.dtype == torch.float8_e4m3fn
    assert sorted(step.seqused_k.tolist()) == [11, 22]
    scale = inputs.dequant_scale_q_nope * impl.fak_descale_float
    queries = inputs.ql_nope.float() * scale, inputs.q_pe.float() * scale
    caches = inputs.k_nope.float(), inputs.k_pe
    latent = reference.mla_attention(*queries, *caches, **step.batch, softmax_scale=impl.scale)
    expected = impl._v_up_proj_batch_major(latent * impl.fak_descale_float)
    largest = expected.abs().max()
    assert mismatch("out", output / largest, expected / largest, TOLERANCE[torch.bfloat16]) is None


def test_raw_page_transfers_keep_the_stock_page_layout_on_a5(tmp_path, torch_npu_package):
    """With 8 heads, a stock peer runs FlashMLA, whose pages interleave latents and rotary keys."""
    install_runtime(torch_npu_package, "A5")
    model = save_checkpoint(tmp_path, head_count=8)
    connector = stub_connector("MooncakeConnectorV2", "kv_consumer")

    engine = start_engine(tmp_path, kv_transfer_config=connector)

    cache = engine.layers[0].kv_cache
    latent_cache = cache if torch.is_tensor(cache) else cache[0]
    assert latent_cache.stride(1) == 512 + 64
    engine.assert_matches(model, prompts(4, 100), max_tokens=3)
    assert engine.replays >= 1


def add_mtp_layer(directory, model):
    """Add a layer that ignores the target's state, and return the function of its logits."""
    draft = save_checkpoint(directory / "draft")
    norms = ("enorm.weight", "hnorm.weight", "shared_head.norm.weight")
    weights = draft.model.layers[0].state_dict() | {name: torch.ones(HIDDEN_SIZE) for name in norms}
    weights["eh_proj.weight"] = torch.eye(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
    weights = {f"model.layers.1.{name}": weight for name, weight in weights.items()}
    checkpoint = directory / "model.safetensors"
    save_file(load_file(checkpoint) | weights, checkpoint)

    def compute_logits(tokens):
        embeddings = draft.model.norm(model.model.embed_tokens(tokens[:, 1:]))
        embeddings[:, 0] = 0
        return draft(inputs_embeds=embeddings).logits

    return compute_logits


def test_prolog_in_mtp_graphs(tmp_path, torch_npu_package):
    install_runtime(torch_npu_package)
    model = save_checkpoint(tmp_path)
    draft_logits = one_by_one(add_mtp_layer(tmp_path, model))
    record_preprocessors()

    engine = start_engine(tmp_path, max_num_seqs=2, **speculation("mtp"))

    assert engine.runner.speculator.decode_cudagraph_manager.graphs
    engine.forbid_the_host_wait()
    engine.assert_drafts_match(model, prompts(20, 6), draft_logits)
    assert engine.on_each_rank(get_preprocessors) == [PROLOG_ONLY]


def test_prolog_on_a_sharded_cache(tmp_path, torch_npu_package):
    install_runtime(torch_npu_package)
    model = save_checkpoint(tmp_path, head_count=6)  # each rank's 3 are padded to 4
    record_preprocessors()

    engine = start_engine(tmp_path, tensor_parallel_size=2, decode_context_parallel_size=2)

    engine.assert_matches(model, prompts(140, 6))
    assert engine.on_each_rank(get_preprocessors) == [PROLOG_ONLY] * 2


def test_prolog_with_prompts_split_between_ranks(tmp_path, torch_npu_package):
    install_runtime(torch_npu_package)
    model = save_checkpoint(tmp_path)
    record_preprocessors()

    engine = start_engine(tmp_path, prefill_context_parallel_size=2)

    engine.assert_matches(model, prompts(9, 1, 7, 110))
    for calls in engine.on_each_rank(get_preprocessors):
        assert ("PCP prolog", "decode") in calls


@pytest.mark.slow
def test_prolog_on_a_sharded_cache_with_mtp(tmp_path, torch_npu_package):
    """Stock stages the new tokens in a workspace here. We have the prolog write to the shard."""
    install_runtime(torch_npu_package)
    model = save_checkpoint(tmp_path)
    add_mtp_layer(tmp_path, model)
    record_preprocessors()
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}

    engine = start_engine(tmp_path, max_num_seqs=2, **ranks, **speculation("mtp"))

    engine.assert_matches(model, prompts(140, 6))
    assert engine.counter("num_drafts") > 0
    assert engine.on_each_rank(get_preprocessors) == [PROLOG_ONLY] * 2
