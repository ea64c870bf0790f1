"""Runs a program's cube scope and its two vector scopes side by side, as their flags allow.

Triton's interpreter would run one scope after the other, and ignore the flags.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from ascend_attn.interpreter.scheduler import Scheduler


class Units:
    """Overrides for the interpreter's builder. Outside a scope, flags do nothing."""

    scopes: dict[str, Callable[[], None]]
    scheduler: Scheduler | None = None

    def execute_with_sub_vec_simulation(self, kernel: Any, arguments: Any, grid: Any) -> None:
        def program(**arguments: Any) -> None:
            self.scopes = {}
            kernel(**arguments)
            if self.scopes:
                self._run_scopes()

        super().execute_with_sub_vec_simulation(program, arguments, grid)  # type: ignore[misc]

    def scope(self, core_mode: str) -> Callable[[Callable[[], None]], None]:
        """Decorates the body of `with scope(core_mode)`, which then runs at the program's end."""
        return lambda body: self.scopes.__setitem__(core_mode, body)

    def sync_block_set(self, sender: str, receiver: str, flag: Any, *pipes: Any) -> None:
        if self.scheduler:
            self.scheduler.set_flag(flag.data.item())

    def sync_block_wait(self, sender: str, receiver: str, flag: Any, *pipes: Any) -> None:
        if self.scheduler:
            self.scheduler.wait_flag(flag.data.item())

    def create_annotation_mark(self, *hint: Any) -> None:
        """Hints are for the compiler, and need no warning here."""

    def create_get_sub_vec_id(self) -> Any:
        if self.scheduler:
            index = self.scheduler.current_unit.sub_block_index
            return TensorHandle(np.array([index], np.int64), tl.int64)
        return super().create_get_sub_vec_id()  # type: ignore[misc]

    def _run_scopes(self) -> None:
        self.scheduler = Scheduler(self.scopes)
        try:
            self.scheduler.run_units()
        finally:
            self.scheduler, self.scopes = None, {}
