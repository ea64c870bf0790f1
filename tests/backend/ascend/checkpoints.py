"""Quantised checkpoints in ModelSlim's format."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.backend.ascend.engine import Engine


def save_modelslim(folder, tensors, kinds=(), **description):
    """Add `tensors` to the checkpoint, and describe it as ModelSlim does."""
    from vllm_ascend.quantization import AscendModelSlimConfig

    AscendModelSlimConfig.get_supported_act_dtypes = lambda _: [Engine.dtype]
    weights = load_file(folder / "model.safetensors") | tensors
    save_file(weights, folder / "model.safetensors")
    description |= dict.fromkeys(weights, "FLOAT") | dict(kinds)
    (folder / "quant_model_description.json").write_text(json.dumps(description))


def quantize_linears(model_directory, model, *suffixes):
    """Convert the layers whose names end in `suffixes` to W8A8_DYNAMIC, on disk and in `model`."""
    from tests.backend.ascend.operators import npu_dynamic_quant

    def round_to_int8(values):
        codes, scale = npu_dynamic_quant(values, torch.int8)
        return codes * scale[..., None]

    tensors = {}
    for name, linear in model.named_modules():
        if name.endswith(suffixes):
            codes, scale = npu_dynamic_quant(linear.weight.data, torch.int8)
            tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"] = codes, scale[:, None]
            tensors[f"{name}.weight_offset"] = torch.zeros(len(scale), 1)
            linear.weight.data = round_to_int8(linear.weight.data)
            linear.register_forward_pre_hook(lambda _, inputs: round_to_int8(*inputs))
    save_modelslim(model_directory, tensors, dict.fromkeys(tensors, "W8A8_DYNAMIC"))
