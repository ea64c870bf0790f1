"""Steps that vllm-ascend's engine needs on any stub of torch-npu."""

import gc
import importlib

from ascend_attn_bench.benchmark.host.stand_in import nothing

MEMORY_BYTES = 64 << 30


def report_free_memory():
    import torch

    for device in (torch.accelerator, torch.npu):
        device.empty_cache = device.empty_host_cache = device.reset_peak_memory_stats = nothing
        device.memory_stats = lambda *_: {}
        device.get_memory_info = device.mem_get_info = lambda *_: (MEMORY_BYTES, MEMORY_BYTES)
        device.memory_reserved = device.memory_allocated = lambda *_: 0
        device.max_memory_allocated = lambda *_: 0
    synchronize = torch.npu.synchronize
    # Dynamo requires a distinct function for each device.
    torch.accelerator.synchronize = lambda *_: synchronize()
    torch.npu.synchronize = lambda *_: synchronize()


def import_engine():
    """Import the engine and vllm-ascend's worker, with vLLM's own samplers."""
    import torch
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm_ascend.platform import NPUPlatform
    from vllm_ascend.utils import adapt_patch

    NPUPlatform.register_triton_kernel_overrides = nothing  # its samplers cannot be interpreted
    topk_topp_sampler.HAS_TRITON = False
    adapt_patch(is_global_patch=True)
    for module in (
        "tests.backend.ascend.operators",
        "tests.backend.ascend.engine",
        "vllm.entrypoints.llm",
        "vllm_ascend.worker.worker",
        "vllm_ascend.worker.v2.model_runner",
    ):
        importlib.import_module(module)
    torch.Stream, torch.Event = torch.npu.Stream, torch.npu.Event
    torch.accelerator.set_stream = nothing
    torch.accelerator.current_stream = lambda *_: torch.npu.current_stream()
    gc.collect = nothing  # vLLM's collections would take a third of each test
