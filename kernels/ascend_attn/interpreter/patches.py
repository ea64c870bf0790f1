"""Installs the mends in Triton's interpreter, once for the process."""

import dataclasses
import functools
import importlib.util
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

from ascend_attn.interpreter.dispatch import wrap_builtin
from ascend_attn.interpreter.memory import Memory, TensorPointer, watchers
from ascend_attn.interpreter.numerics import Numerics, numpy_type
from ascend_attn.interpreter.rewriter import KERNEL_GLOBALS, Rewriter, iterate_range
from ascend_attn.interpreter.units import Units
from ascend_attn.interpreter.values import to_typed

_RELEASE = "3.6"
_one_launch = threading.Lock()  # the interpreter keeps the running program in global state
_stock_patch_lang = stock._patch_lang
_stock_convert = stock._implicit_cvt
_REDUCTIONS = {
    "_sum_combine": np.add,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
    "_elementwise_max_propagate_nan": np.maximum,
}


@functools.cache
def mend() -> None:
    """Mend the interpreter for every Triton kernel in this process."""
    builder = stock.interpreter_builder
    builder.__class__ = type("MendedBuilder", (Numerics, Memory, Units, type(builder)), {})
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    stock.TensorHandle.__post_init__ = lambda handle: None
    stock._get_np_dtype = numpy_type
    stock._patch_attr = _patch_builtin
    stock._patch_lang = _patch_language
    stock._implicit_cvt = _argument
    stock.GridExecutor = _Executor
    stock.FunctionRewriter.ast_transformer = Rewriter()
    vars(stock).update(KERNEL_GLOBALS)  # a rewritten kernel sees this module's globals
    # As a property, `__call__` resolves to the rewritten function with no frame in between.
    stock.InterpretedFunction.__call__ = property(_RewrittenHelpers().__getitem__)
    # If Triton was imported before its mode was set, tl.max and the like were made for compiling.
    JITFunction.__call__ = _call_helper


def _patch_builtin(owner: Any, name: str, builtin: Any, builder: Any, scope: Any) -> None:
    setattr(owner, name, wrap_builtin(name, builtin))


_patched_modules: set[str] = set()


def _patch_language(function: Any) -> Any:
    """Patch what a kernel's module can see, for good. Triton does it anew for every call."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _stock_patch_lang(function)
        tl.range = iterate_range
        tl.reduce = tl.core.reduce = functools.partial(_reduce, tl.reduce)
        tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
    return stock._LangPatchScope()


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    _patch_language(function)
    return stock.FunctionRewriter(function).rewrite_ast()


def _call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(helper.fn)(*args, **kwargs)


class _RewrittenHelpers(dict[Any, Callable[..., Any]]):
    def __missing__(self, helper: Any) -> Callable[..., Any]:
        return self.setdefault(helper, _rewritten(helper.fn))


def _reduce_with(operand: Any, op: np.ufunc, axis: Any, keep: bool, _semantic: Any) -> Any:
    handle = _semantic.builder.create_reduction(operand.handle, op, axis, keep)
    scalar = not keep and (axis is None or len(operand.shape) == 1)
    shape = list(handle.data.shape)
    return tl.tensor(handle, operand.dtype if scalar else tl.block_type(operand.dtype, shape))


_replayed_reduce = wrap_builtin("reduce", _reduce_with)


def _reduce(
    general: Any, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any
) -> Any:
    op = _REDUCTIONS.get(combine_fn.fn.__name__)
    if op is None or combine_fn.fn.__module__ != tl.standard.__name__:
        return general(input, axis, combine_fn, keep_dims)
    return _replayed_reduce(input, op, getattr(axis, "value", axis), bool(keep_dims))


def _argument(value: Any) -> Any:
    """A kernel's argument as the kernel sees it."""
    if isinstance(value, bool):
        return to_typed(stock.interpreter_semantic.to_tensor(value))
    if isinstance(value, float):
        return to_typed(tl.tensor(stock.interpreter_builder.get_fp32(value), tl.float32))
    converted = _stock_convert(value)
    if isinstance(value, torch.Tensor) and value.numel():
        converted.handle.dtype = TensorPointer(converted.dtype.element_ty, value)
    return to_typed(converted)


def _on_cpu(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_on_cpu, value))
    return getattr(value, "is_cpu", True)


@functools.cache
def _check_triton() -> None:
    """The mends replace internals of one release, and the kernels use Ascend's additions to it."""
    on_ascend = importlib.util.find_spec("triton.backends.ascend") is not None
    if not (on_ascend and triton.__version__.startswith(f"{_RELEASE}.")):
        raise RuntimeError(
            f"on a CPU the kernels need triton-ascend {_RELEASE}, but `triton` is "
            f"{'triton-ascend' if on_ascend else 'upstream Triton'} {triton.__version__}"
        )


class _Executor(stock.GridExecutor):
    """Runs on CPU tensors where they lie. Triton copies every storage there and back."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        _check_triton()
        self.in_place = _on_cpu((*args, *kwargs.values()))
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        with _one_launch, np.errstate(all="ignore"):
            for watcher in watchers:
                watcher.begin(self.fn.__name__, named)
            super().__call__(*args, **kwargs)

    def _init_args_hst(self, args: Any, kwargs: Any) -> Any:
        return (args, kwargs) if self.in_place else super()._init_args_hst(args, kwargs)

    def _restore_args_dev(self, *copies: Any) -> None:
        if not self.in_place:
            super()._restore_args_dev(*copies)
