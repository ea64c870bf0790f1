"""What stops start-up, and what the message says."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode, LoRAConfig
from vllm.platforms import current_platform
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.v1.attention.selector import AttentionSelectorConfig

import ascend_attn_vllm
from ascend_attn.launch import intercept
from ascend_attn_vllm import startup
from tests.backend.cpu.models import save_model
from tests.backend.cpu.runner import attention_layers, builder_for
from tests.backend.cpu.server import StartupFailed, serve

REMEDY = "unset ASCEND_ATTN_BACKEND"


def test_a_mistyped_value_stops_the_server(tmp_path):
    save_model(tmp_path, "LlamaForCausalLM")
    message = "ASCEND_ATTN_BACKEND='tritn' is not a backend. Set it to 'triton'"
    with pytest.raises(StartupFailed, match=message), serve(tmp_path, ASCEND_ATTN_BACKEND="tritn"):
        pass


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"use_dcp": True}, "--decode-context-parallel-size above 1 for a layer that is not MLA"),
        ({"use_mla": True, "use_pcp": True, "use_dcp": True}, "size together with"),
        ({"use_mla": True, "use_sparse": True}, "sparse not supported"),
        ({"use_mla": True, "kv_cache_dtype": "fp8"}, "kv_cache_dtype not supported"),
        ({"use_mm_prefix": True, "use_pcp": True}, "bidirectional image tokens"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "KV cache dtype fp8_e5m2"),
        ({"block_size": 24}, "block size 24"),
    ],
)
def test_an_unsupported_option_is_named(option, cause):
    layer = AttentionSelectorConfig(64, torch.float32, "auto", None)._replace(**option)
    with pytest.raises(ValueError, match=f"{cause}.*{REMEDY}"):
        current_platform.get_attn_backend_cls(None, layer)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ({"head_size": 576}, "layers.0: head_dim.*576"),
        ({"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
    ],
)
def test_an_unsupported_layer_is_named(layer, cause):
    with pytest.raises(ValueError, match=f"{cause}.*{REMEDY}"):
        builder_for(attention_layers(layer))


def test_graphs_of_data_parallel_experts_are_refused():
    config = attention_layers()
    config.model_config = SimpleNamespace(is_moe=True, is_mm_prefix_lm=False)
    config.parallel_config.data_parallel_size = 2
    current_platform.check_and_update_config(config)
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    with pytest.raises(ValueError, match="drop the cudagraph settings"):
        current_platform.check_and_update_config(config)


def test_graphs_with_lora_are_refused():
    config = attention_layers()
    config.lora_config = LoRAConfig()
    current_platform.check_and_update_config(config)
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    with pytest.raises(ValueError, match="drop the cudagraph settings or --enable-lora"):
        current_platform.check_and_update_config(config)


@pytest.mark.parametrize("first", ["import vllm", "from vllm import LLM"])
def test_setting_the_variable_after_an_import_is_explained(first):
    script = (
        f"{first}; import os; os.environ['ASCEND_ATTN_BACKEND'] = 'triton'; from vllm import LLM"
    )
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_PLUGINS"}
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert child.returncode == 1
    assert b"set ASCEND_ATTN_BACKEND=triton before importing torch or vLLM" in child.stderr
    assert b"No module named 'torch_npu'" not in child.stderr


def test_taking_no_layer_is_an_error():
    config = attention_layers({})
    config.compilation_config.static_forward_context["layers.0"].impl = SimpleNamespace()
    with pytest.raises(RuntimeError, match=f"would take no layer.*{REMEDY}"):
        startup.announce(config)


def test_another_platform_is_an_error(monkeypatch):
    monkeypatch.setenv("ASCEND_ATTN_BACKEND", "triton")
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY", "")
    monkeypatch.setattr(ascend_attn_vllm, "CPU_PLATFORM", "not.the.Current")
    with pytest.raises(RuntimeError, match=f"vLLM runs on InterpreterPlatform.*{REMEDY}"):
        ascend_attn_vllm.register()


def test_the_selection_reaches_ray_engines(monkeypatch):
    ours = {"ASCEND_ATTN_BACKEND": "triton", "ASCEND_ATTN_TILES": "tiles.json"}
    users = {"VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": "MINE_", "MINE_TOO": "1"}
    for name, value in (ours | users).items():
        monkeypatch.setenv(name, value)
    assert get_env_vars_to_copy().isdisjoint(ours)
    ascend_attn_vllm.register()
    assert get_env_vars_to_copy() >= {*ours, *users}


@pytest.fixture
def faulty_softcap():
    """Stands in for a miscompiled variant: the attention kernel ignores its softcap."""

    def run(launch):
        args = [a._replace(softcap=None) if hasattr(a, "softcap") else a for a in launch.args]
        launch._replace(args=tuple(args)).run()

    with intercept(run):
        yield


@pytest.mark.usefixtures("faulty_softcap", "nothing_checked_yet")
class TestSelfCheck:
    def test_a_fault_in_every_variant_stops_start_up_on_an_accelerator(self, monkeypatch):
        monkeypatch.setattr(startup, "device_type", lambda: "npu")
        builder_for(attention_layers({}))
        with pytest.raises(RuntimeError, match=f"(?s)self-check.*page 16 softcap.*{REMEDY}"):
            builder_for(attention_layers({}, {"logits_soft_cap": 2.0}))

    def test_a_compile_error_gets_a_remedy_too(self, monkeypatch):
        def reject(launch):
            raise LookupError("ub overflow")

        monkeypatch.setenv("ASCEND_ATTN_SELF_CHECK", "1")
        with intercept(reject), pytest.raises(RuntimeError, match=f"(?s)ub overflow.*{REMEDY}"):
            builder_for(attention_layers({}))

    @pytest.mark.parametrize(("device", "value"), [("cpu", ""), ("npu", "0")])
    def test_it_is_off_on_a_cpu_and_on_request(self, monkeypatch, device, value):
        monkeypatch.setattr(startup, "device_type", lambda: device)
        monkeypatch.setenv("ASCEND_ATTN_SELF_CHECK", value)
        with intercept((launches := []).append):
            builder_for(attention_layers({"logits_soft_cap": 2.0}))
        assert launches == []

    def test_an_unknown_setting_is_refused(self, monkeypatch):
        monkeypatch.setenv("ASCEND_ATTN_SELF_CHECK", "of")
        with pytest.raises(ValueError, match="ASCEND_ATTN_SELF_CHECK='of'"):
            builder_for(attention_layers({}))
