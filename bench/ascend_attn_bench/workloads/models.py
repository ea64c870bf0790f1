"""The attention shapes of a model, from a preset or from its Hugging Face configuration."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any

from ascend_attn.layers.mask import UNMASKED, Mask
from ascend_attn.samples import Layer
from ascend_attn_bench.workloads.folders import CONFIG, QUANTISATION, read_config
from ascend_attn_bench.workloads.shapes import Model, Shape, mla_shapes


def _alternating(full: Shape, **local: Any) -> tuple[Shape, ...]:
    return replace(full, **local), full


PRESETS: dict[str, tuple[Shape, ...]] = {
    "qwen3-0.6b": (Shape(16, 8, 128),),
    "qwen3-8b": (Shape(32, 8, 128),),
    "qwen3-30b-a3b": (Shape(32, 4, 128),),
    "qwen3-235b-a22b": (Shape(64, 4, 128),),
    "qwen3-next-80b-a3b": (Shape(16, 2, 256),),
    "qwen2.5-7b": (Shape(28, 4, 128),),
    "llama-3-8b": (Shape(32, 8, 128),),
    "llama-3-70b": (Shape(64, 8, 128),),
    "llama-4-scout": _alternating(Shape(40, 8, 128), mask=Mask.of(chunk=8192)),
    "mistral-7b": (Shape(32, 8, 128, mask=Mask.of(window=4096)),),
    "gemma-2-9b": _alternating(Shape(16, 8, 256, softcap=50.0), mask=Mask.of(window=4096)),
    "gemma-3-27b": _alternating(Shape(32, 16, 128), mask=Mask.of(window=1024)),
    "gemma-3n-e4b": _alternating(Shape(8, 2, 256), mask=Mask.of(window=512)),
    "gpt-oss-20b": _alternating(Shape(64, 8, 64, sinks=True), mask=Mask.of(window=128)),
    "bloom-7b": (Shape(32, 32, 128, alibi=True),),
    "mimo-v2-flash": _alternating(
        Shape(64, 4, 192, 128), kv_heads=8, mask=Mask.of(window=129), sinks=True
    ),
    "bert-base": (Shape(12, 12, 64, mask=UNMASKED, cached=False),),
    "whisper-large": (
        Shape(20, 20, 64, mask=UNMASKED, cached=False),
        Shape(20, 20, 64),
        Shape(20, 20, 64, mask=UNMASKED),
    ),
    "deepseek-v2-lite": mla_shapes(16, 512, 128, 64, 128),
    "deepseek-v3": mla_shapes(128, 512, 128, 64, 128),
    "kimi-k2": mla_shapes(64, 512, 128, 64, 128),
}


def model_layers(name: str, **deployment: Any) -> list[Layer]:
    """Each kind of layer on one rank of a model. The keywords are the fields of `Deployment`."""
    model = read_model(name)
    return [shape.on_rank(replace(model.deployment, **deployment)) for shape in model.shapes]


def read_model(model: str) -> Model:
    """`model` is a folder, its config.json, a preset in any letter case, or a name on the hub."""
    name = model.strip()
    path = Path(name).expanduser()
    if name and path.exists():
        return read_config(path / CONFIG if path.is_dir() else path)
    if name.lower() in PRESETS:
        return Model(PRESETS[name.lower()])
    if name.count("/") == 1 and name[0].isalnum():
        return read_config(_download(name) / CONFIG)
    begun = [preset for preset in PRESETS if name and preset.startswith(name.lower())]
    close = begun or difflib.get_close_matches(name.lower(), PRESETS, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    raise ValueError(
        f"model {model!r} is not a folder, a preset or a hub name (owner/model). "
        f"{hint}Presets: {', '.join(PRESETS)}"
    )


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[CONFIG, QUANTISATION]))
    except Exception as error:  # the hub client raises its HTTP library's own errors
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"model {name!r} is not a folder, and the hub did not give its config.json: {cause}"
        ) from None
