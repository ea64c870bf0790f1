"""Sends a launch to the worker process, since a process that interprets Triton cannot compile."""

import ast
import atexit
import functools
import inspect
import io
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch

from ascend_attn.chips import Chip
from ascend_attn.launch import Launch
from ascend_attn_bench.compiler.variant import specialise

# isort: split
import triton
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import ConstexprFunction, JITCallable

_JIT_SETTINGS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline", "repr")


class CompileError(RuntimeError):
    """The compiler rejected a kernel."""


class _Pickler(cloudpickle.Pickler):
    """Sends kernels by value, so the worker imports neither their module nor its dependencies."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return type(None), ()  # the specialization holds all that matters of a tensor
        if isinstance(obj, torch.finfo):
            return torch.finfo, (getattr(torch, obj.dtype),)
        if isinstance(obj, InterpretedFunction | JITCallable):
            return _by_value(obj)
        return super().reducer_override(obj)


def _by_value(kernel: Any) -> tuple[Any, ...]:
    """Triton compiles from source, so it needs the file and the names that cloudpickle drops."""
    known = getattr(kernel, "kwargs", vars(kernel))
    jit = functools.partial(triton.jit, **{name: known.get(name) for name in _JIT_SETTINGS})
    decorate = triton.constexpr_function if isinstance(kernel, ConstexprFunction) else jit
    file, scope = kernel.fn.__code__.co_filename, kernel.fn.__globals__
    tree = ast.parse(textwrap.dedent(inspect.getsource(kernel.fn)))
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & scope.keys()

    def rebuild(function: Any, used: dict[str, Any]) -> Any:
        function.__code__ = function.__code__.replace(co_filename=file)
        function.__globals__.update(used)
        return decorate(function)

    return rebuild, (kernel.fn, {name: scope[name] for name in names - {kernel.__name__}})


def run_compiler(launch: Launch, chip: Chip, fall_back: bool) -> dict[str, Any]:
    request, limit = io.BytesIO(), None if fall_back else chip.unified_buffer
    _Pickler(request).dump(
        (launch.kernel, specialise(launch), dict(launch.options), chip.arch, chip.cores, limit)
    )
    worker = _worker(os.getpid())
    assert worker.stdin and worker.stdout
    try:
        pickle.dump(request.getvalue(), worker.stdin)
        worker.stdin.flush()
        reply = pickle.load(worker.stdout)
    except KeyboardInterrupt:  # its late reply must not answer the next request
        worker.kill()
        _worker.cache_clear()
        raise
    except (EOFError, BrokenPipeError):
        _worker.cache_clear()
        reply = {"error": f"the compiler's process ended with status {worker.wait()}"}
    if "error" in reply:
        raise CompileError(f"{launch.kernel.__name__} on {chip.name}: {reply['error']}")
    return reply


@functools.cache
def _worker(owner: int) -> subprocess.Popen[bytes]:
    worker = subprocess.Popen(
        [sys.executable, str(Path(__file__).with_name("worker.py"))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    atexit.register(lambda: worker.poll() is None and worker.communicate())
    return worker
