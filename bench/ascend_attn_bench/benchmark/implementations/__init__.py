"""Our kernels and their peers, each as a function from a workload's tensors to its calls."""

from collections.abc import Callable
from dataclasses import dataclass

from ascend_attn_bench.benchmark.implementations import cann, ours, pytorch, vllm_kernels
from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.benchmark.results import OURS
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.inputs import Inputs


@dataclass(frozen=True)
class Implementation:
    name: str
    # One call for each setting worth trying, of which the fastest counts; none if unsupported.
    calls: Callable[[Workload, Inputs], list[Call]]
    operation: str = "attend"
    device: str | None = None  # None for Triton, which runs anywhere and can be estimated
    package: str = "vllm"


ASCEND_ATTN = Implementation(OURS, ours.calls)
PEERS = (
    Implementation("vllm-unified", vllm_kernels.unified),
    Implementation("vllm-mla", vllm_kernels.mla_decode),
    Implementation("vllm-write", vllm_kernels.write, "write"),
    Implementation("flash-attn", vllm_kernels.flash_attention, device="cuda"),
    Implementation("torch-sdpa", pytorch.sdpa, device="cuda", package="torch"),
    Implementation("cann-fia", cann.fused_infer_attention, device="npu", package="torch_npu"),
    Implementation("cann-paged", cann.paged_attention, device="npu", package="torch_npu"),
    Implementation("cann-write", cann.write, "write", device="npu", package="torch_npu"),
)
