"""The attention kernels that ship with vLLM, each through its own launcher."""

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from ascend_attn.runtime import device_type
from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.inputs import Inputs

SEGMENTS = 16  # vLLM's number of KV splits
SPLIT_UP_TO = 256  # requests x KV heads: twice vLLM's own threshold
PAGE = 128  # keys with no cache are shown to the unified kernel as pages of this size


def _kernels(module: str) -> ModuleType:
    settings = {"VLLM_LOGGING_LEVEL": "ERROR"}
    if device_type() != "npu":
        settings["VLLM_PLUGINS"] = ""  # vllm-ascend would claim any machine that it is installed on
    if device_type() == "cpu":
        settings["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM disables a Triton that has no driver
    with patch.dict("os.environ", settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*bisheng")  # only a launch on an NPU needs CANN
        return importlib.import_module(f"vllm.v1.attention.ops.{module}")


@dataclass(frozen=True)
class _Retiled:
    """Stands in for the unified kernel, to give it tiles that its launcher never chooses."""

    kernel: Any
    rows: int

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(**arguments: Any) -> None:
            rows = max(self.rows, arguments["BLOCK_M"])
            tokens = rows // arguments["num_queries_per_kv"]
            blocks = len(arguments["query_ptr"]) // tokens + arguments["num_seqs"]
            self.kernel[(blocks, *grid[1:])](**arguments | {"BLOCK_M": rows, "BLOCK_Q": tokens})

        return launch


def unified(workload: Workload, inputs: Inputs) -> list[Call]:
    """The unified kernel, by tile height, tile width, and whether it splits the keys."""
    g, layer, batch = inputs.geometry, inputs.layer, inputs.batch
    whole_pages = g.page_size or not any(keys % PAGE for keys in batch.kv_lens)
    known = g.mask.uses_only("window", "chunk") and layer.scales == ("tensor", "tensor")
    if g.latent or g.v_head_dim != g.head_dim or not known or not whole_pages:
        return []
    module = _kernels("triton_unified_attention")
    arguments = _unified_arguments(module, inputs)
    page = g.page_size or PAGE
    widest = min(page & -page, 128)

    def call(rows: int, keys: int, scratch: dict[str, Any], series: int) -> Call:
        def run() -> torch.Tensor:
            module.unified_attention(**arguments, **scratch)
            return inputs.out

        tile = {
            "kernel_unified_attention": _Retiled(module.kernel_unified_attention, rows),
            "_get_tile_size": lambda *_, **__: keys,
        }
        settings = f"tile {rows}x{keys}" + (", split" if scratch else "")
        return Call(run, settings, series, context=partial(patch.multiple, module, **tile))

    # The largest tile that fits the chip is the fastest, as long as the queries fill it.
    short = [(16, keys) for keys in (widest, widest // 2, widest // 4) if keys >= 16]
    tall = [(rows, widest) for rows in (128, 64, 32)] + short
    series: list[tuple[list[tuple[int, int]], dict[str, Any]]] = []
    if min(batch.q_lens) <= module.MAX_3D_QUERY_LEN:
        series.append((short, {}))
    if max(batch.q_lens) > module.MAX_3D_QUERY_LEN:
        series.append((tall, {}))
    elif batch.rows * g.kv_heads <= SPLIT_UP_TO:
        series.append((short, _split_scratch(inputs)))
    return [
        call(*tile, scratch, index)
        for index, (tiles, scratch) in enumerate(series)
        for tile in tiles
    ]


def _unified_arguments(module: ModuleType, inputs: Inputs) -> dict[str, Any]:
    g, batch = inputs.geometry, inputs.batch
    k, v = inputs.k, inputs.v
    table, lengths = map(inputs.arguments.get, ("block_table", "seqused_k"))
    if not g.paged:
        k, v = (tensor.unflatten(0, (-1, PAGE)) for tensor in (k, v))
        offsets = inputs.arguments["cu_seqlens_k"]
        pages = torch.arange(max(batch.kv_lens) // PAGE).to(offsets)
        table = (offsets[:-1, None] // PAGE + pages).clamp(max=len(k) - 1)
        lengths = offsets.diff()
    modes, chunk = module.KVQuantMode, g.mask.attention_chunk
    return dict(
        _flash_arguments(inputs),
        k=k,
        v=v,
        block_table=table,
        seqused_k=lengths,
        window_size=(chunk - 1, 0) if chunk else g.mask.window_size,
        chunk_lookback=0 if chunk else -1,
        sinks=inputs.arguments.get("sinks"),
        # Despite its name, this mode multiplies a cache of any type by one scale.
        kv_quant_mode=int(modes.FP8_PER_TENSOR if g.quantized else modes.NONE),
        q_descale=None,
        k_descale=inputs.descales.get("k_descale"),
        v_descale=inputs.descales.get("v_descale"),
        use_td=device_type() != "cuda",  # on Ascend, the default path moves one element at a time
    )


def _split_scratch(inputs: Inputs) -> dict[str, Any]:
    g = inputs.geometry
    shape = inputs.batch.tokens, g.q_heads, SEGMENTS
    scratch = partial(torch.empty, dtype=torch.float32, device=inputs.device)
    return {
        "seq_threshold_3D": 1 << 30,
        "num_par_softmax_segments": SEGMENTS,
        "softmax_segm_output": scratch(*shape, 1 << (g.head_dim - 1).bit_length()),
        "softmax_segm_max": scratch(shape),
        "softmax_segm_expsum": scratch(shape),
    }


def _flash_arguments(inputs: Inputs) -> dict[str, Any]:
    """The arguments that the unified kernel and FlashAttention have in common."""
    names = "causal", "window_size", "alibi_slopes", "cu_seqlens_q", "seqused_k", "block_table"
    return dict(
        {name: inputs.arguments.get(name) for name in names},
        softmax_scale=inputs.softmax_scale,
        softcap=inputs.layer.softcap,
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        out=inputs.out,
        max_seqlen_q=max(inputs.batch.q_lens),
        max_seqlen_k=max(inputs.batch.kv_lens),
    )


def flash_attention(workload: Workload, inputs: Inputs) -> list[Call]:
    """Each version of FlashAttention that this GPU can run."""
    g, layer = inputs.geometry, inputs.layer
    plain = g.mask.uses_only("window") and not (g.latent or layer.sinks or g.quantized)
    if not plain or g.v_head_dim != g.head_dim:
        return []
    flash = importlib.import_module("vllm.vllm_flash_attn")
    arguments = _flash_arguments(inputs) | {"cu_seqlens_k": inputs.arguments.get("cu_seqlens_k")}
    return [
        Call(
            partial(flash.flash_attn_varlen_func, **arguments, fa_version=version),
            f"FA{version}",
            version,
        )
        for version in (2, 3)
        if flash.is_fa_version_supported(version)
    ]


def mla_decode(workload: Workload, inputs: Inputs) -> list[Call]:
    """vLLM's Triton MLA, which keeps the latent and rotary channels in one cache."""
    g, batch = inputs.geometry, inputs.batch
    if not g.latent or inputs.geometry.quantized or max(batch.q_lens) > 1:
        return []
    module = _kernels("triton_decode_attention")
    q, cache = inputs.q, torch.cat([inputs.k, inputs.v], -1)
    table, lengths = inputs.arguments["block_table"], inputs.arguments["seqused_k"]
    lse = q.new_empty(q.shape[:2])
    one = q.new_ones((), dtype=torch.float32)

    def run(scratch: torch.Tensor) -> torch.Tensor:
        tensors = q, cache, cache[..., : g.head_dim], inputs.out, lse
        paging = table, lengths, scratch, scratch.shape[2]
        module.decode_attention_fwd(
            *tensors, *paging, inputs.softmax_scale, g.page_size, 0.0, one, one, is_mla=True
        )
        return inputs.out

    return [
        Call(
            partial(run, one.new_empty(*q.shape[:2], splits, g.head_dim + 1)),
            f"{splits} splits",
            splits,
        )
        for splits in (1, SEGMENTS)
    ]


def write(workload: Workload, inputs: Inputs) -> list[Call]:
    if inputs.geometry.quantized or inputs.k.shape != inputs.v.shape:
        return []
    module = _kernels("triton_reshape_and_cache_flash")
    one = torch.ones((), device=inputs.device)
    tensors = inputs.written._replace(slots=inputs.written.slots.long())
    run = partial(module.triton_reshape_and_cache_flash, *tensors, "auto", one, one)
    # The launcher asks CUDA for its tile on every device; this answer gives the larger one.
    return [Call(run, context=partial(patch, "torch.cuda.get_device_capability", lambda _: (9, 0)))]
