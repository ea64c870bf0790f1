"""Reads a model's folder as serving does. The model's own code is never run."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ascend_attn.layers.mask import Mask
from ascend_attn_bench.workloads.shapes import Deployment, Model, Shape, mla_shapes

CONFIG, QUANTISATION = "config.json", "quant_model_description.json"
LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
# Where a multimodal configuration keeps its language model
_INNER = ("thinker_config", "text_config", "llm_config", "language_config")
_KV_HEADS = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num")
_SPARSE = ("index_topk", "compress_ratios")
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # vLLM serves these in bfloat16


def read_config(path: Path) -> Model:
    try:
        configs = _configs(path)
        shapes = tuple(dict.fromkeys(_shapes_of(configs[-1])))
    except Exception as error:  # transformers' validators raise classes of their own
        raise ValueError(f"cannot read attention shapes from {path}: {error}") from None
    return Model(shapes, Deployment(dtype=_dtype(configs, shapes), **_cache(path.parent)))


def _configs(path: Path) -> list[Any]:
    """From the outermost to the language model's, with the defaults that a file leaves out."""
    from transformers import CONFIG_MAPPING

    configs, inner = [], json.loads(path.read_bytes())
    if not isinstance(inner, dict):
        raise ValueError("it does not hold a JSON object")
    while inner is not None:
        if isinstance(inner, dict):
            kind = inner.get("model_type")
            inner = (CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else SimpleNamespace)(**inner)
        configs.append(inner)
        inner = _first(inner, _INNER)
    return configs


def _first(config: Any, names: tuple[str, ...]) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _dtype(configs: list[Any], shapes: tuple[Shape, ...]) -> torch.dtype:
    """vLLM serves float32 weights in 16 bits: a pooling model's in float16."""
    saved = next(filter(None, (_first(each, ("dtype", "torch_dtype")) for each in configs)), None)
    name = str(saved).removeprefix("torch.")
    pools = not any(shape.cached for shape in shapes)
    half = name == "float16" or (pools and name != "bfloat16")
    able = getattr(configs[0], "model_type", "") not in _NO_FLOAT16
    return torch.float16 if half and able else torch.bfloat16


def _cache(folder: Path) -> dict[str, Any]:
    """A checkpoint of ModelSlim may bring the scales of an int8 cache."""
    path = folder / QUANTISATION
    try:
        kind = json.loads(path.read_bytes()).get("kv_cache_type") if path.exists() else None
    except (ValueError, AttributeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return {"kv_dtype": torch.int8, "scales": "channel"} if kind == "C8" else {}


def _shapes_of(config: Any) -> Iterator[Shape]:
    if _first(config, _SPARSE):
        raise ValueError("its attention is sparse, which stays with stock")
    if getattr(config, "dual_chunk_attention_config", None):
        raise ValueError("it has dual chunk attention, which ascend-attn does not implement")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    # Other kinds, such as linear attention, have no KV cache and never reach the kernels.
    if not set(kinds) & set(LAYER_TYPES):
        raise ValueError(f"none of its layer_types is one of {', '.join(LAYER_TYPES)}")
    for index, kind in enumerate(kinds):
        if kind in LAYER_TYPES:
            uneven = getattr(config, "is_heterogeneous", False)
            yield from _layer_shapes(config.per_layer_config[index] if uneven else config, kind)


def _layer_shapes(config: Any, kind: str) -> tuple[Shape, ...]:
    def field(name: str, default: Any = None) -> Any:
        return getattr(config, name, None) or default

    heads, family = field("num_attention_heads"), field("model_type", "")
    if not heads:
        raise ValueError("it has no num_attention_heads")
    if field("kv_lora_rank"):
        dims = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        return mla_shapes(heads, *(getattr(config, name) for name in dims))
    sliding = kind == "sliding_attention" and getattr(config, "use_sliding_window", True)
    sizes = {
        "window": field("sliding_window", 0) if sliding else 0,
        "chunk": field("attention_chunk_size", 0) if kind == "chunked_attention" else 0,
    }
    one_kv_head = field("multi_query") and not field("new_decoder_architecture")
    shape = Shape(
        heads,
        1 if one_kv_head else _first(config, _KV_HEADS) or heads,
        field("head_dim") or field("kv_channels") or config.hidden_size // heads,
        field("v_head_dim"),
        mask=Mask.of(True, **sizes),
        softcap=float(field("attn_logit_softcapping", 0)),
        alibi=family == "bloom" or bool(field("alibi")),
        sinks=family == "gpt_oss",
    )
    if family == "mimo_v2_flash" and sliding:
        return (replace(shape, kv_heads=2 * shape.kv_heads, sinks=True),)
    cross = replace(shape, mask=Mask.of(False, **sizes))
    encoder = replace(cross, cached=False)
    if field("is_encoder_decoder"):
        return encoder, shape, cross
    return (encoder if "bert" in family else shape,)
