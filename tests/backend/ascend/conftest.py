"""Runs each test of this folder in a process of its own, on the stand-in for an Ascend host.

vllm-ascend patches vLLM and torch as it loads, so it cannot share a process with other tests.
A fork server imports it once.
"""

import inspect
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from tests.backend.ascend.engine import failure
from tests.bench.benchmark import torch_npu_wheel

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.backend.ascend.host"])


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # vllm-ascend writes under the working folder


@pytest.fixture(autouse=True)
def model_dtype():
    """float32 shows small errors. bfloat16 is what users serve, and there every cast is a copy."""
    return "float32"


@pytest.fixture(scope="session")
def torch_npu_package(tmp_path_factory):
    return torch_npu_wheel.unpack(tmp_path_factory.mktemp("wheel"))


def pytest_generate_tests(metafunc):
    if "torch_npu_package" in metafunc.fixturenames:  # the default settings need bfloat16
        return
    subject = metafunc.module.__name__.rpartition(".test_")[2]
    if subject not in ("selection", "stock_prefill", "host_wait", "images", "fp8_latent"):
        marks = [pytest.mark.slow] * (subject != "quantized")
        metafunc.parametrize("model_dtype", ["float32", pytest.param("bfloat16", marks=marks)])


@pytest.hookimpl
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    # Before Python 3.13, the fork server does not inherit sys.path.
    path = os.pathsep.join([str(pyfuncitem.config.rootpath), os.environ.get("PYTHONPATH", "")])
    with mock.patch.dict(os.environ, PYTHONPATH=path), ProcessPoolExecutor(1, PROCESSES) as pool:
        dtype = pyfuncitem.funcargs["model_dtype"]
        if report := pool.submit(failure, test, arguments, dtype).result():
            pytest.fail(report, pytrace=False)
    return True
