"""A vLLM platform that needs no compiled extension: plain PyTorch, and interpreted Triton."""

import resource
from typing import Any

import torch
from vllm.platforms import PlatformEnum
from vllm.platforms.cpu import CpuPlatform

DEFAULT_CACHE_BYTES = 1 << 30


class InterpreterPlatform(CpuPlatform):
    # vLLM resolves its platform early, so most of it cannot be imported at the top of this file.

    _enum = PlatformEnum.OOT
    ray_device_key = "NPU"  # vLLM needs an accelerator that Ray knows, so a cluster declares some

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]  # a checkpoint keeps its own

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from ascend_attn_vllm.backend import require_support
        from ascend_attn_vllm.cpu.attention import CpuBackend
        from ascend_attn_vllm.cpu.mla import CpuMlaBackend
        from ascend_attn_vllm.startup import logger

        if selected_backend is not None:
            # Not an error, since some models set this option themselves.
            logger.warning_once("ascend-attn takes the place of %s", selected_backend.name)
        backend = CpuMlaBackend if attn_selector_config.use_mla else CpuBackend
        require_support(backend, attn_selector_config)
        return f"{backend.__module__}.{backend.__name__}"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from ascend_attn_vllm.cpu.mla import NoPrefillBackend

        return NoPrefillBackend

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        if compilation.cudagraph_mode is None and not _has_capture_sizes(compilation):
            compilation.cudagraph_mode = CUDAGraphMode.NONE  # here they only cost start-up time

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CUDAGraphMode

        from ascend_attn_vllm import image_config

        image_config.adjust_config(vllm_config)
        model = vllm_config.model_config
        in_step = vllm_config.parallel_config.data_parallel_size > 1 and model and model.is_moe
        graphs = vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        if graphs and vllm_config.lora_config:
            raise ValueError(
                "On a CPU, graphs cannot hold LoRA: drop the cudagraph settings or --enable-lora."
            )
        if graphs and in_step:
            raise ValueError(
                "On a CPU, graphs cannot hold a mixture of experts with data parallelism: "
                "drop the cudagraph settings or --data-parallel-size."
            )
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "ascend_attn_vllm.cpu.worker.InterpreterWorker"
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = DEFAULT_CACHE_BYTES

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Each worker calls this once it has loaded its layers."""
        from ascend_attn_vllm.startup import announce

        announce(vllm_config)
        super().update_block_size_for_backend(vllm_config)

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # needs no NUMA node

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "ascend_attn_vllm.cpu.communicator.UnevenCommunicator"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        pass

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return (0, 0)

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        from ascend_attn_vllm.cpu.graph import Graph

        return Graph.capturing


def _has_capture_sizes(compilation: Any) -> bool:
    return bool(
        compilation.cudagraph_capture_sizes
        or compilation.decode_cudagraph_capture_request_sizes
        or compilation.prefill_cudagraph_capture_token_sizes
    )
