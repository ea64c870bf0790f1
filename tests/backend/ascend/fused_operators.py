"""In PyTorch, the operators that vllm-ascend calls with its default settings.

Each follows the operator's documentation in the torch-npu wheel, and has its parameter names.
"""

import torch

from tests.backend.ascend import operators

KERNELS = {}


def register_kernel(kernel):
    KERNELS[kernel.__name__] = kernel
    return kernel


@register_kernel
def npu_rms_norm(input, gamma, epsilon):
    inverse_rms = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * inverse_rms * gamma).to(input.dtype).contiguous(), inverse_rms


@register_kernel
def npu_add_rms_norm(x1, x2, gamma, epsilon):
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@register_kernel
def npu_swiglu(input, dim):
    gate, up = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(input.dtype)


@register_kernel
def npu_dynamic_quant(input, dst_type):
    assert dst_type in (None, 1), dst_type  # 1 is the ScalarType of int8
    return operators.npu_dynamic_quant(input, torch.int8)


@register_kernel
def npu_quant_matmul(x1, x2, scale, pertoken_scale, output_dtype):
    assert output_dtype == 15, output_dtype  # the ScalarType of bfloat16
    return operators.npu_quant_matmul(x1, x2, scale, pertoken_scale, None, torch.bfloat16)


@register_kernel
def npu_add_rms_norm_dynamic_quant(x1, x2, gamma, beta, epsilon, output_mask):
    assert list(output_mask) == [True, False], output_mask
    normalized, _, total = add_rms_norm_bias(x1, x2, gamma, beta, epsilon)
    codes, scale = operators.npu_dynamic_quant(normalized, torch.int8)
    return codes, codes.new_empty(0), total, scale, scale.new_empty(0)


@register_kernel
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    assert cache_mode == "Norm", cache_mode
    write_slots(key_cache, slot_mapping, key)
    write_slots(value_cache, slot_mapping, value)


def write_slots(cache, slots, rows):
    """A slot of -1 writes to page 0, which no request owns: a graph cannot filter rows."""
    slots, page_size = slots.flatten().clamp(min=0), cache.shape[1]
    cache[slots // page_size, slots % page_size] = rows.reshape(-1, *cache.shape[2:])


def add_rms_norm_bias(x1, x2, gamma, beta=None, epsilon=1e-6):
    """`npu_add_rms_norm_bias` of vllm-ascend's compiled extension."""
    normalized, inverse_rms, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    return normalized if beta is None else normalized + beta, inverse_rms, total
