"""Attention that users define: their Triton functions, and the tensors that those read.

`docs/variants.md` describes the functions, and `ascend_attn.examples` has some.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime.jit import KernelInterface

from ascend_attn.arguments import FLOATS, INT32, check_tensor
from ascend_attn.device.blocks import clamp, load_run

PARAMETERS = {
    "score_mod": ("score", "request", "head", "query", "key", "tensors"),
    "mask_mod": ("request", "head", "query", "key", "tensors"),
    "key_bounds": ("request", "query", "tensors"),
}
_WINDOW = tl.constexpr(1024)  # elements of a tensor that `read` holds on chip at once


class Table(NamedTuple):
    """One of the user's tensors, as `read` takes it."""

    pointer: Any
    rows: Any  # both sizes are floats, since Triton would compile anew for some integers
    columns: Any  # 1 for a vector
    # Both are None or 1, so that they select code.
    on_chip: Any = None  # whether blocks are gathered on chip, which needs the pipelined schedule
    windows: Any = None  # whether it is larger than a window


class Mods(NamedTuple):
    """The functions of a call, each of which may be None."""

    score_mod: Any = None
    mask_mod: Any = None
    key_bounds: Any = None


NO_MODS = Mods()


def check_function(name: str, function: Any) -> None:
    wanted = PARAMETERS[name]
    jitted = isinstance(function, KernelInterface)
    if function is not None and not (jitted and len(function.arg_names) == len(wanted)):
        raise ValueError(
            f"{name} must be a @triton.jit function of ({', '.join(wanted)}), got {function!r}"
        )


def _table(name: str, tensor: torch.Tensor, device: torch.device) -> Table:
    check_tensor(name, tensor, getattr(tensor, "shape", ()), FLOATS + INT32, device)
    rows, columns, *more = *tensor.shape, *[1] * (2 - tensor.dim())
    fits = 0 < rows * columns <= 1 << 30 and max(rows, columns) <= 1 << 24
    if more or not (fits and tensor.is_contiguous()):
        raise ValueError(
            f"{name} must be a contiguous vector or matrix, with sides from 1 to 2**24 and up to "
            f"2**30 elements, got shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        )
    return Table(tensor, float(rows), float(columns))


def on_chip(tables: tuple[Table, ...]) -> tuple[Table, ...]:
    sizes = (1 if each.pointer.numel() > _WINDOW.value else None for each in tables)
    return tuple(t._replace(on_chip=1, windows=n) for t, n in zip(tables, sizes, strict=True))


def tables_of(mods: Mods, tensors: Any, device: torch.device) -> tuple[Table, ...] | None:
    """Check a call's functions and `mod_tensors`."""
    if not isinstance(tensors, tuple | list):
        raise ValueError(f"mod_tensors must be a tuple of tensors, got {type(tensors).__name__}")
    if tensors and not any(mods):
        raise ValueError("mod_tensors needs a score_mod, a mask_mod or key_bounds to read them")
    for name, function in mods._asdict().items():
        check_function(name, function)
    named = ((f"mod_tensors[{index}]", tensor) for index, tensor in enumerate(tensors))
    return tuple(_table(*each, device) for each in named) or None


@triton.jit
def read(table: Table, row: tl.tensor, column: tl.tensor = 0) -> tl.tensor:
    """`tensor[row, column]`, for numbers or blocks that broadcast. Both are clamped to fit."""
    rows, columns = table.rows.to(tl.int32), table.columns.to(tl.int32)
    place = clamp(row, 0, rows - 1) * columns + clamp(column, 0, columns - 1)
    if len(place.shape) == 0 or table.on_chip is None:
        values = tl.load(table.pointer + place)
    else:
        values = _gather(table, rows * columns, place.reshape(place.numel)).reshape(place.shape)
    return values if values.dtype == tl.int32 else values.to(tl.float32)


@triton.jit
def _gather(table: Table, size: tl.tensor, places: tl.tensor) -> tl.tensor:
    """On chip, from one window after another. A load would go element by element."""
    if table.windows is None:
        values = _pick(table, 0, size, places)
    else:
        first = tl.min(places, 0)
        values = _pick(table, first, size, tl.minimum(places - first, _WINDOW - 1))
        last = tl.max(places, 0)
        while first + _WINDOW <= last:
            first = tl.min(tl.where(places >= first + _WINDOW, places, last), 0)
            found = _pick(table, first, size, clamp(places - first, 0, _WINDOW - 1))
            values = tl.where(places >= first, found, values)
    return values


@triton.jit
def _pick(table: Table, first: tl.tensor, size: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    window = load_run(table.pointer, first, size, _WINDOW)
    return tl.gather(window if window.dtype == tl.int32 else window.to(tl.float32), offsets, 0)
