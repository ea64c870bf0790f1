"""PyTorch's own attention on a GPU. It has no pages, so it gets the keys gathered beforehand."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.inputs import Inputs

_BACKENDS = {"FlashAttention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def sdpa(workload: Workload, inputs: Inputs) -> list[Call]:
    """For requests of one length that are all decodes or all whole prompts."""
    g, layer, batch = inputs.geometry, inputs.layer, inputs.batch
    (queries, keys), *others = set(batch.requests)
    options = g.mask.sizes() or g.latent or g.quantized or layer.softcap or layer.alibi
    if others or queries not in (1, keys) or options or layer.sinks:
        return []

    def dense(cache: torch.Tensor) -> torch.Tensor:
        if g.paged:
            cache = cache[inputs.arguments["block_table"][:, : -(-keys // g.page_size)].long()]
        return cache.reshape(batch.rows, -1, *cache.shape[-2:])[:, :keys].transpose(1, 2)

    q = inputs.q.unflatten(0, (batch.rows, queries)).transpose(1, 2)
    k, v, causal = dense(inputs.k), dense(inputs.v), g.mask.causal and queries > 1

    def run() -> torch.Tensor:
        out = scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=inputs.softmax_scale, enable_gqa=True
        )
        return out.transpose(1, 2).flatten(0, 1)

    return [
        Call(run, name, series, context=partial(sdpa_kernel, backend))
        for series, (name, backend) in enumerate(_BACKENDS.items())
    ]
