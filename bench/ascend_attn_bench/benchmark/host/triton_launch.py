"""triton-ascend's real launch path, down to its native launcher, which is left out."""

import functools
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.ascend.launcher import wrap_handle_tensordesc
from triton.compiler import CompiledKernel
from triton.runtime.interpreter import InterpretedFunction

from ascend_attn_bench.benchmark.host.stand_in import nothing


class _AlreadyCompiled(triton.JITFunction):
    def _do_compile(self, key: str, signature: dict[str, Any], device: int, *_: Any) -> Any:
        kernel = CompiledKernel.__new__(CompiledKernel)
        vars(kernel).update(
            name=self.__name__,
            src=None,
            function=None,
            packed_metadata=None,
            _initialization_complete=True,
            _init_handles=nothing,
            _run=wrap_handle_tensordesc(nothing, signature),
        )
        self.device_caches[device][0][key] = kernel
        return kernel


def through_triton() -> AbstractContextManager[object]:
    """Meanwhile a launch goes to Triton's JIT, and not to its interpreter."""
    return patch.object(InterpretedFunction, "__getitem__", lambda f, grid: _compiled(f)[grid])


@functools.cache
def _compiled(kernel: Any) -> Any:
    return _AlreadyCompiled(kernel.fn, **kernel.kwargs)
