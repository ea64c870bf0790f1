"""The form in which an implementation is handed over for timing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    """One implementation, at one setting, ready to run on one layer's tensors."""

    run: Callable[[], Any]  # returns the output of attention, or the plan
    settings: str = ""
    series: int = 0  # of the calls in one series, only the first that works is timed
    # Arguments that live on the host, which an ACL graph must be given for every replay.
    host_lengths: dict[str, Any] | None = None
    eager_only: bool = False  # its users never capture it
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered outside the timing
