"""Runs each test of this directory in a new process, whose device is the virtual NPU."""

import inspect
import pickle
import subprocess
import sys

import pytest

from tests.virtual_npu.environment import get_environment

CHILD = """
import pickle, sys, torch  # torch loads the device
test, arguments = pickle.load(sys.stdin.buffer)
test(**arguments)
"""


@pytest.fixture(autouse=True)
def chip():
    """Tests override it with `parametrize`."""
    return "910B3"


@pytest.hookimpl
def pytest_pyfunc_call(pyfuncitem):
    test, values = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: values[name] for name in inspect.signature(test).parameters}
    directory = pyfuncitem._request.getfixturevalue("tmp_path")
    child = subprocess.run(
        [sys.executable, "-c", CHILD],
        input=pickle.dumps((test, arguments)),
        env=get_environment(values["chip"]) | {"HOME": str(directory)},  # vllm-ascend logs there
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if child.returncode:
        pytest.fail(child.stdout.decode()[-6000:], pytrace=False)
    return True
