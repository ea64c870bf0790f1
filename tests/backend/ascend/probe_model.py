"""A model of bare attention layers, for options whose own families need many CANN operators."""

from types import SimpleNamespace

import torch
from torch import nn
from transformers import LlamaConfig
from vllm import ModelRegistry
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm_ascend.attention.attention_v1 import AscendAttentionBackend

from ascend_attn import reference
from tests.backend.cpu.models import SIZES, VOCABULARY, save_model

HIDDEN, HEADS, KV_HEADS = 64, 4, 2


class Layer(nn.Module):
    def __init__(
        self,
        dim=64,
        v_dim=64,
        window=None,
        chunk=0,
        sinks=False,
        shares=None,
        stock=False,
        late=False,
    ):
        """A `late` layer gets its settings as some drafts do, after it is built."""
        super().__init__()
        self.late = late
        self.dim, self.v_dim, self.window = dim, v_dim, window
        self.chunk, self.shares, self.stock = chunk, shares, stock
        self.sinks = nn.Parameter(torch.randn(HEADS) + 3) if sinks else None
        self.widths = HEADS * dim, KV_HEADS * dim, KV_HEADS * v_dim
        self.qkv = nn.Parameter(torch.randn(HIDDEN, sum(self.widths)) * 0.15)
        self.out = nn.Parameter(torch.randn(HEADS * v_dim, HIDDEN) * 0.05)

    def build_attention(self, cache_config, index):
        options = {"cache_config": cache_config, "prefix": f"layers.{index}.attn"}
        sizes = HEADS, self.dim, self.dim**-0.5
        if self.chunk:
            return ChunkedLocalAttention(*sizes, self.chunk, KV_HEADS, **options)
        if self.shares is not None and not self.late:
            options["kv_sharing_target_layer_name"] = f"layers.{self.shares}.attn"
        if self.stock:  # as the models do that name their own backend
            options["attn_backend"] = AscendAttentionBackend
        options.update(per_layer_sliding_window=self.window, head_size_v=self.v_dim)
        attention = Attention(*sizes, KV_HEADS, sinks=self.sinks, **options)
        if self.late:
            attention.sliding_window = None  # as Laguna's DFlash draft keeps all its pages
            if self.shares is not None:  # as Gemma 4's MTP draft gets its target
                attention.kv_sharing_target_layer_name = f"layers.{self.shares}.attn"
        return attention

    def expected(self, q, k, v):
        offsets = torch.tensor([0, len(q)], dtype=torch.int32)
        return reference.varlen_attention(
            q.unflatten(1, (HEADS, -1)),
            k.unflatten(1, (KV_HEADS, -1)),
            v.unflatten(1, (KV_HEADS, -1)),
            cu_seqlens_q=offsets,
            cu_seqlens_k=offsets,
            causal=True,
            window_size=((self.window or 0) - 1, -1),
            attention_chunk=self.chunk,
            sinks=self.sinks,
        ).flatten(1)


class Weights(nn.Module):
    """The model's arithmetic. Called on whole sequences, it is the reference."""

    def __init__(self, layers):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(Layer(**layer) for layer in layers)

    def run(self, tokens, attend):
        hidden, keys_and_values = self.words(tokens), []
        for index, layer in enumerate(self.layers):
            q, *kv = (hidden @ layer.qkv).split(layer.widths, -1)
            keys_and_values.append(kv)
            hidden = hidden + attend(index, q, keys_and_values) @ layer.out
        return hidden

    def logits(self, hidden):
        return hidden @ self.words.weight.T * 0.02

    def forward(self, tokens, use_cache):
        def attend(index, q, keys_and_values):
            layer = self.layers[index]
            return layer.expected(
                q, *keys_and_values[index if layer.shares is None else layer.shares]
            )

        return SimpleNamespace(logits=self.logits(self.run(tokens[0], attend))[None])


class ProbeForCausalLM(nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.weights = Weights(vllm_config.model_config.hf_config.probe_layers)
        self.attention = nn.ModuleList(
            layer.build_attention(vllm_config.cache_config, index)
            for index, layer in enumerate(self.weights.layers)
        )

    def embed_input_ids(self, input_ids):
        return self.weights.words(input_ids)

    def forward(self, input_ids, positions, **_):
        # A layer that shares is handed its own keys, which it must not store.
        return self.weights.run(input_ids, lambda i, q, kv: self.attention[i](q, *kv[i]))

    def compute_logits(self, hidden_states):
        return self.weights.logits(hidden_states)

    def load_weights(self, weights):
        parameters = dict(self.weights.named_parameters())
        for name, value in weights:
            if name in parameters:
                default_weight_loader(parameters[name], value)


def save_probe(folder, *layers):
    """Make `folder` a model with these layers, and return its reference."""
    save_model(folder, "LlamaForCausalLM")  # for a tokenizer and a file of weights
    ModelRegistry.register_model("ProbeForCausalLM", ProbeForCausalLM)
    sizes = SIZES | {"num_hidden_layers": len(layers), "max_position_embeddings": 512}
    config = LlamaConfig(**sizes, architectures=["ProbeForCausalLM"], probe_layers=layers)
    config.save_pretrained(folder)
    return Weights(layers)
