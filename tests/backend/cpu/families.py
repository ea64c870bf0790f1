"""A tiny model configuration for each kind of attention."""

import json
from dataclasses import dataclass

ALTERNATING = ["sliding_attention", "full_attention"]
ONE_HEAD_EACH = {"hidden_size": 256, "head_dim": None, "num_key_value_heads": None}


@dataclass
class Family:
    architecture: str
    config: dict
    mode: str = "FULL"
    sizes: tuple = (2, 12)
    options: tuple = ()
    layers: str = "2 of 2 layers"  # as the start-up line has it


_SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ALTERNATING * 2,
    "sliding_window": 8,
}
_MIMO_ROPE = {"rope_theta": 10000.0, "partial_rotary_factor": 0.5}
_MIMO_AS_VLLM_NAMES_IT = {
    **_MIMO_ROPE,
    "hybrid_layer_pattern": [1, 0],
    "layernorm_epsilon": 1e-5,
    "sliding_window_size": 8,
    "swa_head_dim": 96,
    "swa_v_head_dim": 64,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "add_swa_attention_sink_bias": True,
}

FAMILIES = {
    "softcap and windows": Family(
        "Gemma2ForCausalLM",
        {"sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
        mode="FULL_AND_PIECEWISE",
        sizes=(1,),
    ),
    "two geometries in one cache group": Family(
        "Gemma3ForCausalLM",
        {"sliding_window": 8, "layer_types": ALTERNATING},
        sizes=(1, 2, 4, 8),
        options=("--disable-hybrid-kv-cache-manager",),
    ),
    "sinks": Family(
        "GptOssForCausalLM", {"sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
    ),
    "chunked local attention": Family(
        "Llama4ForCausalLM",
        {
            "attention_chunk_size": 16,
            "no_rope_layers": [1, 0],
            "num_local_experts": 2,
            "intermediate_size_mlp": 64,
        },
    ),
    "values smaller than keys": Family(
        "MiMoV2FlashForCausalLM",
        {
            "head_dim": 96,
            "v_head_dim": 64,
            "sliding_window": 8,
            "layer_types": ALTERNATING,
            "mlp_layer_types": ["dense", "dense"],
            "rope_parameters": {
                kind: {"rope_type": "default", **_MIMO_ROPE} for kind in ALTERNATING
            },
        },
        options=("--hf-overrides", json.dumps(_MIMO_AS_VLLM_NAMES_IT)),
    ),
    "heads of 40": Family("LlamaForCausalLM", {"head_dim": 40}),
    "shared KV": Family(
        "Gemma4ForCausalLM",
        {**_SHARED_KV, "global_head_dim": 128, "hidden_size_per_layer_input": 0},
        layers="4 of 4 layers",
    ),
    "shared KV in Gemma 3n": Family(
        "Gemma3nForCausalLM",
        {
            **_SHARED_KV,
            "vocab_size_per_layer_input": 96,
            "hidden_size_per_layer_input": 16,
            "laurel_rank": 8,
            "activation_sparsity_pattern": [0.0] * 4,
            "initializer_range": 0.05,
        },
        layers="4 of 4 layers",
    ),
    "hybrid": Family(
        "Lfm2ForCausalLM",
        {
            "hidden_size": 256,
            "head_dim": None,
            "layer_types": ["conv", "full_attention"],
            "conv_dim": 256,
            "block_dim": 256,
        },
        mode="FULL_DECODE_ONLY",
        layers="1 of 2 layers on the CPU (Triton interpreter, planned for Ascend 910B3), "
        "with prefill in Triton; left to stock: 1 on ShortConvAttentionBackend",
    ),
    "MLA": Family(
        "DeepseekV3ForCausalLM",
        {
            "head_dim": None,
            "num_key_value_heads": 4,
            "kv_lora_rank": 128,
            "q_lora_rank": 32,
            "qk_rope_head_dim": 32,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
            "first_k_dense_replace": 1,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "n_routed_experts": 4,
            "n_group": 2,
            "topk_group": 1,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
        },
    ),
}
