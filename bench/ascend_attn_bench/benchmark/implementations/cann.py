"""CANN's closed operators, through torch-npu, with the layouts and masks that vllm-ascend uses."""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ascend_attn.layers.mask import UNMASKED
from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.inputs import Inputs
from ascend_attn_vllm.ascend import cann


def fused_infer_attention(workload: Workload, inputs: Inputs) -> list[Call]:
    import torch_npu

    g, layer, batch = inputs.geometry, inputs.layer, inputs.batch
    if layer.softcap or layer.alibi or g.quantized or not g.mask.uses_only("window"):
        return []
    lengths = {
        "actual_seq_qlen": list(itertools.accumulate(batch.q_lens)),
        "actual_seq_kvlen": list(batch.kv_lens if g.paged else itertools.accumulate(batch.kv_lens)),
    }
    key, value, cache = _cache(inputs)
    arguments = dict(
        input_layout="TND",
        num_query_heads=g.q_heads,
        num_key_value_heads=g.kv_heads,
        softmax_scale=inputs.softmax_scale,
        learnable_sink=inputs.arguments["sinks"].to(g.dtype) if layer.sinks else None,
        **lengths,
        **cache,
        **_mask(inputs),
    )

    query = inputs.tensors[0].contiguous()

    def run() -> torch.Tensor:
        return torch_npu.npu_fused_infer_attention_score_v2(query, key, value, **arguments)[0]

    return [Call(run, host_lengths=lengths)]


def _cache(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    g = inputs.geometry
    if not g.paged:
        return inputs.k, inputs.v, {}
    paging = {"block_table": inputs.arguments["block_table"], "block_size": g.page_size}
    if not g.latent:
        return inputs.k.flatten(2), inputs.v.flatten(2), paging
    latent, rope = (cache.view(len(cache), 1, g.page_size, -1) for cache in (inputs.k, inputs.v))
    return latent, latent, paging | {"query_rope": inputs.tensors[1].contiguous(), "key_rope": rope}


def _mask(inputs: Inputs) -> dict[str, Any]:
    mask = inputs.geometry.mask
    # As in stock, a decode step goes without a mask: its one query sees every key.
    decodes = max(inputs.batch.q_lens) == 1 and not mask.hides_early_keys
    return cann.mask_arguments(UNMASKED if decodes else mask, inputs.device)


def handed_over(workload: Workload, inputs: Inputs) -> list[Call]:
    """What the backend does for prompts under `ASCEND_ATTN_PREFILL=stock`."""
    if not inputs.geometry.paged:  # MLA's, which stock's own code gives to the operator
        calls = fused_infer_attention(workload, inputs) if inputs.geometry.mask.causal else []
        return [replace(call, eager_only=True) for call in calls]
    if not cann.takes(inputs.layer):
        return []
    batch, mask = inputs.batch, inputs.geometry.mask
    ends = list(itertools.accumulate(batch.q_lens))
    prompts = cann.Prompts(ends, list(batch.kv_lens), inputs.arguments["block_table"])
    prefill = partial(cann.prefill, inputs.q, inputs.k, inputs.v, prompts, mask)
    return [Call(lambda: inputs.out.copy_(prefill(inputs.softmax_scale)), eager_only=True)]


def paged_attention(workload: Workload, inputs: Inputs) -> list[Call]:
    """The decode-only operator, which takes no option."""
    import torch_npu

    g, layer = inputs.geometry, inputs.layer
    options = layer.softcap or layer.alibi or layer.sinks or g.quantized or g.latent
    if options or g.mask.sizes() or not g.paged or max(inputs.batch.q_lens) > 1:
        return []
    lengths = {"context_lens": inputs.arguments["seqused_k"].cpu()}

    def run() -> torch.Tensor:
        torch_npu._npu_paged_attention(
            query=inputs.q,
            key_cache=inputs.k,
            value_cache=inputs.v,
            num_kv_heads=g.kv_heads,
            num_heads=g.q_heads,
            scale_value=inputs.softmax_scale,
            block_table=inputs.arguments["block_table"],
            out=inputs.out,
            **lengths,
        )
        return inputs.out

    return [Call(run, host_lengths=lengths)]


def write(workload: Workload, inputs: Inputs) -> list[Call]:
    import torch_npu

    if inputs.geometry.quantized:
        return []
    return [Call(partial(torch_npu.npu_scatter_pa_kv_cache, *inputs.written, cache_mode="Norm"))]
