"""Stand-ins for plans and Triton functions, which no operator of PyTorch's can take as they are."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch

_plans: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_functions: list[Any] = []


class PlanTicket(NamedTuple):
    """What `plan_attention` returns inside `torch.compile`."""

    ticket: torch.Tensor


def issue(plan: Any) -> torch.Tensor:
    """A number on the host. A refresh counts as writing it, which orders the calls that read it."""
    _plans[number := next(_numbers)] = plan
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def holding(plan: Any) -> torch.Tensor:
    """Another ticket, which keeps its plan alive."""
    ticket = plan.ticket.clone()
    ticket.plan = plan
    return ticket


def plan_of(ticket: torch.Tensor) -> Any:
    return _plans[int(ticket)]


@torch.compiler.assume_constant_result
def number_of(function: Any) -> int:
    if not any(function is known for known in _functions):
        _functions.append(function)
    return next(number for number, known in enumerate(_functions) if function is known)


def function_of(number: int) -> Any:
    return _functions[number]
