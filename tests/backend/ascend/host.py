"""Importing this makes the process an Ascend host whose NPU is the CPU.

vllm-ascend's platform, worker, model runner, speculators and graph managers stay the real ones.
"""

import faulthandler
import importlib
import os

from ascend_attn_bench.benchmark.host import stand_in
from tests.backend.ascend.host_setup import import_engine, report_free_memory


def _graphs_can_reduce_and_scatter():
    """gloo's own ends in a copy from a temporary tensor, which a graph would freeze."""
    import torch.distributed as distributed

    def reduce_scatter_tensor(output, whole, group):
        distributed.all_reduce(total := whole.clone(), group=group)
        output.copy_(total.chunk(group.size())[group.rank()])

    distributed.reduce_scatter_tensor = reduce_scatter_tensor


faulthandler.enable()
os.environ["HF_HUB_OFFLINE"] = "1"
stand_in.install()
stand_in.put_npu_tensors_on("cpu")
report_free_memory()
stand_in.make_groups_of("gloo")
_graphs_can_reduce_and_scatter()
stand_in.adapt_vllm()
import_engine()
importlib.import_module("vllm.model_executor.models.transformers")
