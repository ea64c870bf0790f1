"""The entry points, as far as they work without vLLM."""

import os
import subprocess
import sys
from unittest import mock

import pytest

import ascend_attn_vllm
from ascend_attn_vllm import selection


@pytest.fixture(autouse=True)
def no_npu(monkeypatch):
    monkeypatch.delitem(sys.modules, "vllm_ascend", raising=False)
    monkeypatch.setattr(ascend_attn_vllm, "find_spec", {"vllm_ascend": "found"}.get)
    with mock.patch.dict(os.environ, clear=True):
        yield


@pytest.mark.parametrize("value", ["triton", "TRITON", " Triton\r"])
def test_the_value_is_read_in_any_case(value):
    os.environ["ASCEND_ATTN_BACKEND"] = value
    assert selection.selected()
    assert ascend_attn_vllm.cpu_platform() == ascend_attn_vllm.CPU_PLATFORM


@pytest.mark.parametrize("environment", [{}, {"ASCEND_ATTN_BACKEND": ""}])
def test_without_the_variable_nothing_is_imported_or_set(environment):
    script = """
import os, sys
before = dict(os.environ)
import ascend_attn_vllm as plugin
print(plugin.hide_vllm_ascend(), plugin.cpu_platform(), plugin.register(), os.environ == before)
print({"torch", "triton", "vllm", "ascend_attn"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "None None None True\nset()\n"


def test_with_torch_npu_the_cpu_platform_stands_back(monkeypatch):
    monkeypatch.setattr(ascend_attn_vllm, "find_spec", lambda name: "found")
    os.environ["ASCEND_ATTN_BACKEND"] = "triton"
    ascend_attn_vllm.hide_vllm_ascend()
    assert ascend_attn_vllm.cpu_platform() is None
    assert not {"TRITON_INTERPRET", "VLLM_PLUGINS"} & set(os.environ)


def test_without_torch_npu_the_plugins_of_vllm_ascend_are_left_out():
    os.environ["ASCEND_ATTN_BACKEND"] = "triton"
    ascend_attn_vllm.hide_vllm_ascend()
    names = os.environ["VLLM_PLUGINS"].split(",")
    assert [name for name in names if name.startswith("ascend")] == ["ascend_attn"]
    assert "lora_filesystem_resolver" in names


def test_the_users_list_of_plugins_is_kept():
    os.environ.update(ASCEND_ATTN_BACKEND="triton", VLLM_PLUGINS="ascend_attn,mine")
    ascend_attn_vllm.hide_vllm_ascend()
    assert os.environ["VLLM_PLUGINS"] == "ascend_attn,mine"


@pytest.mark.parametrize("version", ["0.23.0", "0.36.0", "0.350.0"])
def test_another_vllm_is_refused(monkeypatch, version):
    os.environ["ASCEND_ATTN_BACKEND"] = "triton"
    monkeypatch.setattr(selection.metadata, "version", lambda name: version)
    with pytest.raises(RuntimeError, match=f"needs vllm 0.35.x, but {version} is installed"):
        ascend_attn_vllm.register()
