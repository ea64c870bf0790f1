"""Which backend vLLM's selector gets on vllm-ascend, and what stops start-up."""

import json
import os
import re
from contextlib import contextmanager, nullcontext
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.backend.ascend.engine import POSITIONS, Engine, chip_profile
from tests.backend.cpu.models import save_model

OURS = "ascend_attn_vllm.ascend.attention.AscendBackend"


@contextmanager
def configured(variable="triton"):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins
    from vllm_ascend.ascend_config import init_ascend_config

    os.environ["ASCEND_ATTN_BACKEND"] = variable
    load_general_plugins()
    config = VllmConfig()
    init_ascend_config(config)
    with set_current_vllm_config(config):
        yield


def select(kv_cache_dtype="auto", **layer):
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    layer = AttentionSelectorConfig(128, torch.bfloat16, kv_cache_dtype, None, **layer)
    return current_platform.get_attn_backend_cls(None, attn_selector_config=layer, num_heads=8)


def test_with_the_variable_unset_nothing_is_touched():
    from vllm_ascend.platform import NPUPlatform

    before = dict(vars(NPUPlatform))
    with configured(""):
        assert select() == "vllm_ascend.attention.attention_v1.AscendAttentionBackend"
    assert vars(NPUPlatform) == before


def test_dense_and_mla_layers_are_ours_and_sparse_ones_are_not():
    with configured("Triton"):
        assert select() == OURS
        assert select(use_mla=True) == "ascend_attn_vllm.ascend.mla.MlaBackend"
        assert select(use_mla=True, use_sparse=True).endswith(".AscendSFABackend")


@pytest.mark.parametrize(
    ("check", "ours"),
    [("_validate_flash_attn_backend", "Flash"), ("_validate_flash_attn_npu_3", "Flash3")],
)
def test_stocks_flash_attention_is_replaced_too(check, ours):
    with configured(), mock.patch(f"vllm_ascend.platform.{check}", return_value=True):
        assert select() == OURS.replace("AscendBackend", f"InPlaceOf{ours}")


def test_mla_drafts_of_block_speculators_stay_with_stock():
    from vllm.compilation.backends import set_model_tag

    with configured(), set_model_tag("dspark_head"):
        assert select() == OURS
        assert select(use_mla=True) == "vllm_ascend.attention.mla_v1.AscendMLABackend"


def test_unsupported_options_are_refused_by_name():
    refusals = {
        "parallel-size together with": {"use_mla": True, "use_pcp": True, "use_dcp": True},
        "--decode-context-parallel-size": {"use_dcp": True},
        "int8 without the scales": {"kv_cache_dtype": "int8"},
        "KV cache dtype mxfp8": {"kv_cache_dtype": "mxfp8"},
        "image tokens": {"use_mm_prefix": True, "use_pcp": True},
        "quantised MLA cache": {"use_mla": True, "kv_cache_dtype": "fp8"},
        "MLA with bidirectional image": {"use_mla": True, "use_mm_prefix": True},
        "MLA with a sliding window": {"use_mla": True, "has_sliding_window": True},
        "enable_adaptive_verification": {"use_mla": True, "use_adaptive_verification": True},
    }
    with configured():
        for cause, layer in refusals.items():
            with pytest.raises(ValueError, match=f"{cause}.*unset ASCEND_ATTN_BACKEND"):
                select(**layer)


def test_unsupported_settings_of_vllm_ascend_are_refused_by_name():
    from vllm_ascend.ascend_config import get_ascend_config

    with configured():
        settings = get_ascend_config()
        with (
            mock.patch.object(settings, "enable_kv_nz", True),
            pytest.raises(ValueError, match="NZ"),
        ):
            select(use_mla=True)
        xlite = mock.patch.object(settings.xlite_graph_config, "enabled", True)
        with xlite, pytest.raises(ValueError, match="xlite"):
            select()
        fa3 = mock.patch("vllm_ascend.platform._validate_fa3_backend", return_value=True)
        with fa3, pytest.raises(ValueError, match="enable_training_consistency"):
            select()


def test_unsupported_models_and_checkpoints_are_refused_by_name():
    from vllm.config import get_current_vllm_config

    from ascend_attn_vllm.ascend.choice import choose_backend

    stock = "vllm_ascend.attention.attention_v1.AscendAttentionBackend"
    layer = SimpleNamespace(kv_cache_dtype="auto")
    c8 = SimpleNamespace(enable_c8_quant=True)
    refusals = {
        "diffusion models": {"model_config": SimpleNamespace(is_diffusion=True)},
        "C8 checkpoint with --kv-transfer": {"quant_config": c8, "kv_transfer_config": True},
    }
    with configured():
        for cause, fields in refusals.items():
            patched = mock.patch.multiple(get_current_vllm_config(), **fields)
            with patched, pytest.raises(ValueError, match=cause):
                choose_backend(stock, layer)
        dynamic_int8 = mock.patch("vllm_ascend.utils.is_qfa_int8_kv_quant", return_value=True)
        with dynamic_int8, pytest.raises(ValueError, match="QK_INT8_DYNAMIC_V_INT8"):
            choose_backend(stock, layer)


def test_batch_invariance_and_unsharded_drafts_are_refused_for_sharded_mla(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with configured():
        from ascend_attn_vllm.ascend.mla_shards import ShardedMlaBuilder

        with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT=1 for MLA"):
            select(use_mla=True, use_dcp=True)
        with pytest.raises(ValueError, match="an MLA draft with a whole cache"):
            ShardedMlaBuilder(SimpleNamespace(dcp_sharded=False))


def test_the_unified_allocator_gets_stocks_cache_shapes():
    from vllm.v1.kv_cache_interface import AttentionSpec

    with configured():
        from ascend_attn_vllm.ascend.attention import AscendBackend

        spec = AttentionSpec(block_size=128, num_kv_heads=2, head_size=64, dtype=torch.half)
        shapes, dtypes = AscendBackend.get_runtime_shapes_and_dtypes(spec, 3)
    assert (shapes, dtypes) == (((3, 128, 2, 64),) * 2, (torch.half,) * 2)


def test_the_310p_is_refused():
    with configured(), chip_profile("_310P"), pytest.raises(ValueError, match="310P"):
        select()


def test_another_release_of_vllm_ascend_is_refused():
    versions = {"vllm": "0.35.0+empty", "vllm-ascend": "0.23.0"}
    message = r"needs vllm-ascend 0\.35\.x, but 0\.23\.0 is installed"
    with (
        mock.patch.object(
            metadata,
            "version",
            lambda name, real=metadata.version: versions.get(name) or real(name),
        ),
        pytest.raises(RuntimeError, match=message),
        configured(),
    ):
        pass


def test_the_variable_reaches_ray_engines_and_workers():
    from vllm.ray.ray_env import get_env_vars_to_copy
    from vllm.v1.executor.ray_env_utils import get_driver_env_vars

    with configured():
        assert "ASCEND_ATTN_BACKEND" in get_env_vars_to_copy()
        assert get_driver_env_vars(set())["ASCEND_ATTN_BACKEND"] == "triton"


def test_the_doctor_asks_the_real_selector(monkeypatch):
    from ascend_attn_bench.doctor import probes

    monkeypatch.setenv("ASCEND_ATTN_BACKEND", "triton")
    assert probes.backend() == OURS


QWEN = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": 2}
VERDICTS = {
    "sharded": (QWEN | {"dtype": "float16"}, "-tp 4", ["2 layers taken 8/8x128 float16, with"]),
    "hybrid": (
        {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
        | {"num_hidden_layers": 4, "num_experts": 16},
        "",
        ["3 layers left to stock they are recurrent", "1 layer taken 16/2x256, with built-in"],
    ),
    "head size": (QWEN | {"head_dim": 520}, "", ["2 layers refused .*520"]),
    "option": (QWEN, "--kv-cache-dtype int8", ["the model refused .*int8 without the scales"]),
    "sparse": (
        {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
        | {"num_hidden_layers": 1},
        "",
        ["1 layer left", "1 layer left to stock .* sparse", "the model refused .*take no layer"],
    ),
}


@pytest.mark.parametrize("case", VERDICTS)
def test_the_doctor_sorts_a_models_layers_by_the_rules_of_serving(tmp_path, monkeypatch, case):
    from ascend_attn_bench.doctor.layers import _sort

    monkeypatch.setenv("ASCEND_ATTN_BACKEND", "triton")
    config, flags, expected = VERDICTS[case]
    (tmp_path / "config.json").write_text(json.dumps(config))
    for line, pattern in zip(_sort([str(tmp_path), *flags.split()]), expected, strict=True):
        assert re.match(pattern, " ".join(line)), line


def test_layers_left_to_stock_are_named(tmp_path):
    from tests.backend.ascend.probe_model import save_probe

    save_probe(tmp_path, {}, {"stock": True})
    log = Engine(tmp_path).log
    assert "takes 1 of 2 layers" in log
    assert "left to stock: 1 on AscendAttentionBackend" in log


def test_taking_no_layer_is_an_error(tmp_path):
    from tests.backend.ascend.probe_model import save_probe

    save_probe(tmp_path, {"stock": True})
    with pytest.raises(RuntimeError, match=r"no layer of this model \(1 on AscendAttentionBackend"):
        Engine(tmp_path)


@pytest.mark.parametrize("fault", [False, True])
def test_the_self_check_stops_start_up_if_a_kernel_is_wrong(tmp_path, monkeypatch, fault):
    from ascend_attn.launch import intercept

    launched = []

    def run(launch):
        launched.append(launch.kernel.__name__)
        if not (fault and launched[-1] == "join_kernel"):
            launch.run()

    monkeypatch.setenv("ASCEND_ATTN_SELF_CHECK", "1")
    save_model(tmp_path, "Qwen3ForCausalLM", num_key_value_heads=1, **POSITIONS)
    stops = pytest.raises(RuntimeError, match=r"(?s)self-check.*4/1x64.*unset ASCEND_ATTN")
    with intercept(run), stops if fault else nullcontext():
        Engine(tmp_path)
    assert launched.count("join_kernel") == (4 if fault else 1)  # each variant, for both layers
