"""Runs vLLM's own Triton kernels in the interpreter, in a process that compiles ours."""

from contextlib import ExitStack
from functools import cache, partial
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tests.virtual_npu import stream
from tests.virtual_npu.operators import move_to_host

_compile_and_launch = JITFunction.run
_patch_language = interpreter._patch_lang


def interpret_vllm_kernels():
    JITFunction.run = _launch_kernel


def _launch_kernel(kernel, *args, grid, warmup, **kwargs):
    if not kernel.module.startswith("vllm"):
        return _compile_and_launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    if not warmup:
        args, kwargs = tree_map_only(torch.Tensor, move_to_host, (args, kwargs))
        stream.submit_task(partial(_interpret_kernel, kernel, grid, args, kwargs))


def _interpret_kernel(kernel, grid, args, kwargs):
    """The interpreter patches `triton.language`, and the compiler needs it restored."""
    with ExitStack() as stack:

        def patch_language(function):
            stack.callback(_patch_language(function).restore)
            return interpreter._LangPatchScope()

        def call_helper(helper, *args, **kwargs):
            return _get_interpreted(helper.fn)(*args, **kwargs)

        stack.enter_context(mock.patch.object(interpreter, "_patch_lang", patch_language))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call_helper))
        _get_interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)


_get_interpreted = cache(interpreter.InterpretedFunction)
