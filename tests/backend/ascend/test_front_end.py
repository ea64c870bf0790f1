"""A front-end process, such as a Ray driver, has torch-npu but no NPU. Its workers have one."""

import os
import sys

import pytest
import torch

from tests.backend.ascend.engine import POSITIONS, Engine
from tests.backend.cpu.deepseek import save_deepseek
from tests.backend.cpu.models import prompts, save_model


def hide_device_until_fork():
    """Make every import of `ascend_attn` fail in this process, but not in its forked workers."""
    kernel_modules = {
        name: module
        for name, module in sys.modules.items()
        if name.partition(".")[0] == "ascend_attn"
    }
    is_available = torch.npu.is_available

    def restore_device():
        sys.modules.update(kernel_modules)
        torch.npu.is_available = is_available

    for name in [name for name in sys.modules if name.startswith("ascend_attn_vllm")]:
        del sys.modules[name]  # a cached module would not execute its imports again
    sys.modules.update(dict.fromkeys(kernel_modules))
    torch.npu.is_available = lambda: False
    os.register_at_fork(after_in_child=restore_device)


@pytest.mark.parametrize("attention", ["GQA", "MLA"])
def test_config_scheduler_and_executor_do_not_import_the_kernels(tmp_path, attention):
    if attention == "MLA":
        model = save_deepseek(tmp_path, num_hidden_layers=1)
    else:
        model = save_model(tmp_path, "Qwen3ForCausalLM", num_hidden_layers=1, **POSITIONS)
    hide_device_until_fork()

    engine = Engine(tmp_path, distributed_executor_backend="mp")

    assert engine.on_each_rank(list_impl_packages) == [["ascend_attn_vllm"]]
    engine.assert_matches(model, prompts(5), max_tokens=2)


def list_impl_packages(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    impls = [layer.impl for layer in layers if hasattr(layer, "impl")]
    return [type(impl).__module__.partition(".")[0] for impl in impls]
