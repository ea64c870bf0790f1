"""The one way in which kernels are launched, and a hook for tools that look at launches."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from operator import methodcaller
from typing import Any, NamedTuple

from ascend_attn.runtime import upstream_triton

# A GPU is a test device. These fit the Ascend tiles into its registers and shared memory.
_GPU_OPTIONS = {"num_warps": 8, "num_stages": 1}


class Launch(NamedTuple):
    kernel: Any  # a @triton.jit function
    grid: tuple[int, ...]
    args: tuple[Any, ...]  # every parameter in order, compile-time constants included
    options: Mapping[str, Any]  # for the Ascend compiler

    def run(self) -> Any:
        """Returns the compiled kernel, or None in the interpreter and for meta tensors."""
        if self._on_meta:
            return None
        return self.kernel[self.grid](*self.args, **self._device_options)

    def launcher_bytes(self) -> int:
        """Compile, and return the workspace that triton-ascend allocates for each such launch."""
        if self._on_meta:
            return 0
        compiled = self.kernel.warmup(*self.args, grid=self.grid, **self._device_options)
        per_program = getattr(compiled.metadata, "workspace_size", 0) if compiled else 0
        return max(per_program, 0) * math.prod(self.grid)

    @property
    def _on_meta(self) -> bool:
        first = self.args[0]
        return getattr(first[0] if isinstance(first, tuple) else first, "is_meta", False)

    @property
    def _device_options(self) -> Mapping[str, Any]:
        return _GPU_OPTIONS if upstream_triton() else self.options


_handler: ContextVar[Callable[[Launch], None]] = ContextVar(
    "launch_handler", default=methodcaller("run")
)


def launch(kernel: Any, programs: int, *args: Any, options: Mapping[str, Any] = {}) -> None:
    submit(Launch(kernel, (programs,), args, options))


def submit(launch: Launch) -> None:
    _handler.get()(launch)


def profiled_as(name: str) -> Callable[[object], str]:
    """A `repr` for triton.jit, which names the binary, and so its rows in a profile."""
    return lambda _: f"ascend_attn_{name}"


@contextmanager
def intercept(handler: Callable[[Launch], None]) -> Iterator[Callable[[Launch], None]]:
    """Hand each launch to `handler`, which may run it or pass it to the yielded, outer one."""
    outer, token = _handler.get(), _handler.set(handler)
    try:
        yield outer
    finally:
        _handler.reset(token)
