"""Checks of shapes, dtypes, devices and strides. None reads a value on the device."""

import math
from numbers import Real
from typing import Any

import torch

from ascend_attn.chips import Chip
from ascend_attn.runtime import device_type

INT32 = (torch.int32,)
FLOAT32 = (torch.float32,)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FLOAT32 = torch.finfo(torch.float32)


def check_device(device: torch.device) -> None:
    if device.type not in (device_type(), "meta"):
        raise ValueError(f"the kernels run on the {device_type()} here, but got device {device}")


def check_rank(name: str, tensor: Any, dims: tuple[str, ...]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() != len(dims):
        raise ValueError(f"{name} must be [{', '.join(dims)}], got shape {tuple(tensor.shape)}")


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    *,
    dense_rows: bool = True,
) -> None:
    """Meta tensors, which tools use to look at launches, go with any device."""
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device and not tensor.is_meta and device.type != "meta":
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")
    if dense_rows and shape and shape[-1] > 1 and tensor.stride(-1) != 1 and tensor.numel():
        raise ValueError(f"the last stride of {name} must be 1, got strides {tensor.stride()}")


def check_writable(name: str, tensor: torch.Tensor) -> None:
    strides = tensor.stride()
    if 0 in strides and any(n > 1 and not s for n, s in zip(tensor.shape, strides, strict=True)):
        raise ValueError(f"{name} is written, so it cannot be a broadcast, got strides {strides}")


def check_table(table: torch.Tensor | None, least: tuple[int, int], device: torch.device) -> None:
    """Check a block table that must have at least the given rows and columns."""
    check_rank("block_table", table, ("rows", "max_pages"))
    assert table is not None
    shape = table.shape
    check_tensor("block_table", table, shape, INT32, device)
    if shape[0] < least[0] or shape[1] < least[1]:
        raise ValueError(
            f"block_table needs at least {least[0]} rows and {least[1]} columns, "
            f"got shape {tuple(shape)}"
        )


def check_number(name: str, value: Any, low: float = -math.inf) -> float:
    """A Python or NumPy number as a float. The kernels take it, and its inverse, as float32."""
    number = float(value) if isinstance(value, float | Real) else math.nan
    if not (number == 0 or _FLOAT32.tiny <= abs(number) <= _FLOAT32.max) or number < low:
        bound = "" if low == -math.inf else f" from {low} up"
        raise ValueError(f"{name} must be a number{bound} that float32 can hold, got {value!r}")
    return number


def check_integer(name: str, value: Any) -> int:
    """A whole Python or NumPy number as an int, the only kind that Triton takes."""
    if not isinstance(value, int | Real) or value % 1:
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    return int(value)  # type: ignore[arg-type]


def check_chip_reads(kv_dtype: torch.dtype, chip: Chip) -> None:
    if kv_dtype == torch.float8_e4m3fn and not chip.fp8:
        raise ValueError(f"chip {chip.name} has no FP8: use an int8 cache, got {kv_dtype}")
