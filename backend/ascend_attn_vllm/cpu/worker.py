"""vLLM's CPU worker, without the compiled extension and with graphs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from vllm.v1.worker.cpu_worker import CPUWorker  # first: it turns streams and events into no-ops

# isort: split
from triton.runtime.jit import JITFunction
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.v1.attention.ops import dcp
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.pcp_manager import PCPManager
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.workspace import init_workspace_manager

from ascend_attn_vllm.backend import claim_diffkv
from ascend_attn_vllm.cpu import graph
from ascend_attn_vllm.cpu.experts import PlainExperts
from ascend_attn_vllm.startup import logger


class InterpreterWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _replace_native_code()
        _install_graphs()
        if envs.VLLM_BATCH_INVARIANT:
            _multiply_row_by_row()
        _split_any_models_prompts()
        claim_diffkv("ascend_attn_vllm.cpu.attention.CpuBackend")
        # Not CPUWorker's own, which claims a NUMA node for each rank through the extension.
        Worker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True

    def init_device(self) -> None:
        super().init_device()
        init_workspace_manager(self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def compile_or_warm_up_model(self) -> Any:
        mode = self.compilation_config.cudagraph_mode
        if mode != CUDAGraphMode.NONE:
            try:
                self.model_runner.capture_model()
            except graph.HostReadError as error:
                raise RuntimeError(
                    f"On a CPU, graphs cannot hold this model with these options ({error}): "
                    "drop the cudagraph settings."
                ) from error
            captured = self.model_runner.cudagraph_manager._capture_descs
            for kind, buckets in captured.items():
                sizes = sorted({bucket.num_tokens for bucket in buckets})
                logger.info("Captured %s graphs for %s tokens", kind.name, sizes)
        return super().compile_or_warm_up_model()


def _replace_native_code() -> None:
    _set(torch.accelerator, empty_host_cache=lambda: None)
    topk_topp_sampler.HAS_TRITON = False  # its kernel asks for the device's properties
    UnquantizedFusedMoEMethod.register_oot(PlainExperts)

    # To launch this kernel, vLLM counts its constants, which the interpreter does not list.
    merge = dcp._CORRECT_ATTN_CP_OUT_KERNEL.kernel
    merge.constexprs = JITFunction(merge.fn).constexprs

    # The grid function of hybrid models' convolution overwrites the arguments that it is shown.
    # Triton shows it a copy, but the interpreter does not.
    kernel = causal_conv1d._causal_conv1d_fwd_kernel
    run = kernel.run
    kernel.run = lambda *args, grid, **kwargs: run(*args, grid=lambda m: grid(dict(m)), **kwargs)


def _install_graphs() -> None:
    _set(torch.cuda, CUDAGraph=graph.Graph, graph=graph.capture)
    _set(torch.ops._C, weak_ref_tensor=torch.Tensor.detach)
    GroupCoordinator.graph_capture = lambda self, context=None: nullcontext(context)


def _split_any_models_prompts() -> None:
    """vLLM allows prefill context parallelism for MLA alone, since its other backends lack it."""
    validate = PCPManager.validate_config

    def validate_config(vllm_config: Any, *args: Any) -> None:
        with mock.patch.object(type(vllm_config.model_config), "use_mla", True):
            validate(vllm_config, *args)

    PCPManager.validate_config = staticmethod(validate_config)


def _multiply_row_by_row() -> None:
    """BLAS rounds a row by the size of its batch, and vLLM's cure for that is for GPUs."""
    linear = torch.nn.functional.linear

    def by_rows(x: torch.Tensor, *weights: Any) -> torch.Tensor:
        return torch.cat([linear(row.clone(), *weights) for row in x.split(1, dim=-2)], dim=-2)

    _set(torch.nn.functional, linear=by_rows)
    batch_invariant.init_batch_invariance = lambda: None


def _set(target: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)
