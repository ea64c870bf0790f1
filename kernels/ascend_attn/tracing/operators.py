"""The operations as PyTorch operators, in `torch.ops.ascend_attn`. Eager calls pass them by.

An operator has its operation's arguments but for `out`, and takes plans and functions as `tickets`.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from ascend_attn.layers.mask import Mask
from ascend_attn.mods import PARAMETERS
from ascend_attn.tracing import tickets
from ascend_attn.tracing.backward import forward_only

Operation = TypeVar("Operation", bound=Callable[..., Any])

_SIZES = [each.name for each in fields(Mask) if each.type is int]
_TYPES = {  # of the arguments that are not tensors
    **dict.fromkeys(("causal", "batch_invariant", "return_softmax_lse", "share_prefixes"), "bool"),
    **dict.fromkeys(("softmax_scale", "softcap"), "float"),
    **dict.fromkeys((*_SIZES, *PARAMETERS), "int"),
    **dict.fromkeys(("window_size", "shard"), "int[]"),
    "num_tokens": "SymInt",
    "mod_tensors": "Tensor[]",
}
_PLANS = ("plan", "self")


class Results(NamedTuple):
    """What a kind of operator returns, and how that relates to its operation's result."""

    schema: str
    fake: Callable[[dict[str, Any]], Any]  # from the arguments by name
    pack: Callable[[Any], Any]
    unpack: Callable[[Any, dict[str, Any]], Any]


def attention_results(rows: str, width: str) -> Results:
    """An output with the tokens and heads of one argument, and the last size of another.

    The log-sum-exp is empty unless it was asked for.
    """

    def fake(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
        like = given[rows]
        tokens, heads, _ = like.shape
        lse = (heads, tokens) if given.get("return_softmax_lse") else (0,)
        out = like.new_empty(tokens, heads, given[width].shape[-1])
        return out, like.new_empty(lse, dtype=torch.float32)

    def pack(result: Any) -> tuple[Tensor, Tensor]:
        if isinstance(result, Tensor):
            return result, result.new_empty(0, dtype=torch.float32)
        return result

    def unpack(result: Any, given: dict[str, Any]) -> Any:
        out = result[0] if given.get("out") is None else given["out"].copy_(result[0])
        return (out, result[1]) if given.get("return_softmax_lse") else out

    return Results("(Tensor, Tensor)", fake, pack, unpack)


NOTHING = Results("()", lambda given: None, lambda result: None, lambda result, given: None)
PLAN = Results(
    "Tensor",
    lambda given: torch.empty((), dtype=torch.int64, device="cpu"),
    tickets.holding,
    lambda ticket, given: tickets.PlanTicket(ticket),
)


def operator(results: Results, *written: str, name: str = "") -> Callable[[Operation], Operation]:
    """Register an operation, which then goes through its operator whenever it is traced."""

    def decorate(operation: Any) -> Any:
        order = list(inspect.signature(operation).parameters)
        op = _register(operation, name or operation.__name__, results, written)
        probe = int(order[0] == "self")  # its first tensor

        @functools.wraps(operation)
        def call(*args: Any, **named: Any) -> Any:
            tensor = args[probe] if len(args) > probe else named.get(order[probe])
            if not (torch.compiler.is_compiling() or isinstance(tensor, FakeTensor)):
                return operation(*args, **named)
            given = {order[index]: value for index, value in enumerate(args)} | named
            if results is PLAN and given.get("plan") is not None:
                return _refreshed(**given)
            plain = {
                _renamed(name): _plain(name, value, tensor)
                for name, value in given.items()
                if name != "out"
            }
            return results.unpack(op(**plain), given)

        return call

    return decorate


def _register(operation: Any, name: str, results: Results, written: tuple[str, ...]) -> Any:
    parameters = dict(inspect.signature(operation).parameters)
    masks = [each.name for each in fields(Mask)] if parameters.pop("mask", None) else []
    required = [name for name, each in parameters.items() if each.default is each.empty]
    names = [name for name in dict.fromkeys([*required, *parameters, *masks]) if name != "out"]

    def declared(index: int, name: str) -> str:
        kind = f"Tensor(a{index}!)" if name in written else _TYPES.get(name, "Tensor")
        if name not in required:
            return f"{kind}? {name}=None"
        return f"{kind}{'?' * (parameters[name].annotation == Tensor | None)} {_renamed(name)}"

    def run(*values: Any) -> Any:
        given = dict.fromkeys(required) | {
            name: _original(name, value)
            for name, value in zip(names, values, strict=False)
            if value is not None
        }
        with torch.no_grad():
            return results.pack(operation(**given))

    schema = ", ".join(declared(*each) for each in enumerate(names))
    op = torch.library.custom_op(
        f"ascend_attn::{name}",
        run,
        mutates_args=tuple(map(_renamed, written)),
        schema=f"({schema}) -> {results.schema}",
    )
    op.register_fake(lambda *values: results.fake(dict(zip(names, values, strict=False))))
    if "out" in parameters:
        forward_only(op)
    return op


def _refreshed(plan: Any, q: Tensor, **given: Any) -> Any:
    """`plan_attention` with a plan. The attention call checks its geometry."""
    names = "cu_seqlens_q", "seqused_k", "block_table", "share_prefixes", "mod_tensors"
    kept = {name: value for name, value in given.items() if name in names}
    torch.ops.ascend_attn.refresh_plan(plan.ticket, num_tokens=q.shape[0], **kept)
    return plan


def _renamed(name: str) -> str:
    return "plan" if name == "self" else name


def _plain(name: str, value: Any, beside: Any) -> Any:
    if value is None:
        return None
    if name in _PLANS:
        return value.ticket
    if name in PARAMETERS:
        return tickets.number_of(value)
    if name.endswith("_descale") and not isinstance(value, Tensor):
        return beside.new_full((), value, dtype=torch.float32)
    return value


def _original(name: str, value: Any) -> Any:
    if name in _PLANS:
        return tickets.plan_of(value)
    return tickets.function_of(value) if name in PARAMETERS else value
