"""A tiny DeepSeek, and a layer for its multi-token prediction."""

import torch
from safetensors.torch import load_file, save_file

from tests.backend.cpu.models import save_model

DEEPSEEK = {
    "head_dim": None,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 8,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 512,
}


def save_deepseek(folder, **sizes):
    return save_model(folder, "DeepseekV3ForCausalLM", **DEEPSEEK | sizes)


def add_mtp_layer(folder, model):
    """Add one that ignores the target's state, and return what it computes."""
    head = save_deepseek(folder / "head", num_hidden_layers=1)
    weights = head.model.layers[0].state_dict() | {
        "enorm.weight": torch.ones(64),
        "hnorm.weight": torch.ones(64),
        "eh_proj.weight": torch.eye(64, 128),
        "shared_head.norm.weight": torch.ones(64),
    }
    weights = {f"model.layers.2.{name}": value for name, value in weights.items()}
    save_file(load_file(folder / "model.safetensors") | weights, folder / "model.safetensors")
    head.lm_head = model.lm_head

    def next_logits(tokens):
        words = head.model.norm(model.model.embed_tokens(tokens[:, 1:]))
        words[:, 0] = 0
        return head(inputs_embeds=words).logits

    return next_logits
