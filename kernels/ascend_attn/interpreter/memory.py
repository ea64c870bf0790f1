"""Loads and stores for Triton's interpreter, and a hook for tools that look at them."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

from ascend_attn.interpreter.numerics import encode, numpy_type


class Watcher(Protocol):
    """Sees each access before it happens. `offsets` count elements from the tensor's first."""

    def begin(self, kernel: str, arguments: dict[str, Any]) -> None: ...

    def load(
        self, program: int, tensor: torch.Tensor, offsets: np.ndarray, mask: np.ndarray | None
    ) -> None: ...

    def store(
        self,
        program: int,
        tensor: torch.Tensor,
        offsets: np.ndarray,
        mask: np.ndarray | None,
        values: np.ndarray,
    ) -> None: ...


watchers: list[Watcher] = []


@contextmanager
def watch(watcher: Watcher) -> Iterator[None]:
    """Show `watcher` every launch, load and store."""
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


class TensorPointer(tl.pointer_type):
    """The type of one tensor argument. Pointers derived from it keep it, and so their tensor."""

    def __init__(self, element: Any, tensor: torch.Tensor) -> None:
        super().__init__(element)
        self.tensor = tensor
        dtype = numpy_type(element)
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        array = {"data": (tensor.data_ptr(), False), "shape": (span,), "typestr": dtype.str}
        self.elements = np.asarray(SimpleNamespace(__array_interface__=array | {"version": 3}))
        self.element_count = span
        self._first = np.array(tensor.data_ptr(), np.int64)
        self._shift = np.array(dtype.itemsize.bit_length() - 1, np.int64)

    def to_offsets(self, addresses: np.ndarray) -> np.ndarray:
        offsets = addresses.view(np.int64) - self._first
        offsets >>= self._shift
        return offsets

    def to_addresses(self, offsets: np.ndarray) -> np.ndarray:
        return ((offsets << self._shift) + self._first).view(np.uint64)

    def load_integer(self, offset: int) -> int:
        if watchers or not 0 <= offset < self.element_count:
            return self.load(np.array([offset], np.int64), None, None).item()
        return self.elements.item(offset)

    def load(
        self, offsets: np.ndarray, mask: np.ndarray | None, other: np.ndarray | None
    ) -> np.ndarray:
        if mask is not None:
            offsets, mask = _broadcast_mask(offsets, mask)
        for watcher in watchers:
            watcher.load(interpreter_builder.grid_idx[0], self.tensor, offsets, mask)
        active = offsets if mask is None else offsets[mask]
        if not self._contains(active):
            return _load_addresses(self.to_addresses(offsets), self, mask, other)
        if mask is None:
            return self.elements.take(active)
        values = np.full(mask.shape, 0 if other is None else other, self.elements.dtype)
        values[mask] = self.elements.take(active)
        return values

    def store(self, offsets: np.ndarray, values: np.ndarray, mask: np.ndarray | None) -> None:
        if mask is not None:
            offsets, mask = _broadcast_mask(offsets, mask)
        if values.shape != offsets.shape:
            values = np.broadcast_to(values, offsets.shape)
        for watcher in watchers:
            watcher.store(interpreter_builder.grid_idx[0], self.tensor, offsets, mask, values)
        active = offsets if mask is None else offsets[mask]
        if self._contains(active):
            self.elements[active] = values if mask is None else values[mask]
        else:
            _store_addresses(self.to_addresses(offsets), self, values, mask)

    def _contains(self, offsets: np.ndarray) -> bool:
        if not offsets.size:
            return True
        unsigned = offsets.view(np.uint64)
        return unsigned.item(unsigned.argmax()) < self.element_count


def _broadcast_mask(offsets: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `offsets` and `mask` in one shape. The mask is None if it enables every lane."""
    mask = np.asarray(mask, bool)
    is_full = np.count_nonzero(mask) == mask.size
    if mask.shape != offsets.shape:
        shape = np.broadcast(offsets, mask).shape
        if offsets.shape != shape:
            offsets = np.broadcast_to(offsets, shape)
        if not is_full:
            mask = np.full(shape, mask)
    return offsets, None if is_full else mask


def _load_addresses(
    addresses: np.ndarray, dtype: Any, mask: np.ndarray | None, other: np.ndarray | None
) -> np.ndarray:
    """Load with Triton's own routine, which takes any address."""
    other = np.zeros(1, numpy_type(dtype.element_ty)) if other is None else other
    addresses, mask, other = np.broadcast_arrays(addresses, True if mask is None else mask, other)
    return InterpreterBuilder.create_masked_load(
        interpreter_builder,
        TensorHandle(addresses, dtype),
        TensorHandle(mask, tl.int1),
        TensorHandle(other, dtype.element_ty),
        *(None, None, False),
    ).data


def _store_addresses(
    addresses: np.ndarray, dtype: Any, values: np.ndarray, mask: np.ndarray | None
) -> None:
    addresses, values, mask = np.broadcast_arrays(addresses, values, True if mask is None else mask)
    InterpreterBuilder.create_masked_store(
        interpreter_builder,
        TensorHandle(addresses, dtype),
        TensorHandle(values, dtype.element_ty),
        TensorHandle(mask, tl.int1),
        *(None, None),
    )


def _materialize_block(block: Any, checked_axes: Any) -> tuple[np.ndarray, tuple[slice, ...]]:
    """Return a block pointer's addresses in its declared shape, and their index in the block."""
    addresses, index = block.base.data.reshape(()), []
    item_size = block.base.dtype.element_ty.itemsize
    for axis, size in enumerate(block.block_shape):
        offset, start, stop = block.offsets[axis].data.item(), 0, size
        if axis in checked_axes:
            start = min(max(-offset, 0), size)
            stop = min(max(block.shape[axis].data.item() - offset, start), size)
        steps = np.arange(offset + start, offset + stop) * (block.strides[axis].data * item_size)
        addresses = addresses[..., None] + steps.view(np.uint64)
        index.append(slice(start, stop))
    return addresses, tuple(index)


class Memory:
    """Overrides for the interpreter's builder. What is not inside an argument is left to it."""

    def create_addptr(self, pointers: Any, offsets: Any) -> Any:
        size = pointers.dtype.element_ty.itemsize or 1
        steps = offsets.data.astype(np.uint64)  # negative offsets wrap, and so subtract
        steps *= size
        return TensorHandle(pointers.data + steps, pointers.dtype)

    def create_load(self, pointers: Any, *hints: Any) -> Any:
        return self.create_masked_load(pointers, None, None)

    def create_store(self, pointers: Any, values: Any, *hints: Any) -> None:
        self.create_masked_store(pointers, values, None)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        source = pointers.dtype
        mask, other = (None if handle is None else handle.data for handle in (mask, other))
        if isinstance(source, TensorPointer):
            values = source.load(source.to_offsets(pointers.data), mask, other)
        else:
            values = _load_addresses(pointers.data, source, mask, other)
        return TensorHandle(values, source.element_ty)

    def create_tensor_pointer_load(self, block: Any, checked: Any, padding: Any, *_: Any) -> Any:
        """Beyond the shape that it declares, a block pointer has no lanes, only padding."""
        addresses, index = _materialize_block(block, checked)
        dtype = block.base.dtype.element_ty
        if padding is not None and padding.name == "PAD_NAN":
            values = encode(np.full(block.block_shape, np.nan, np.float32), dtype)
        else:
            values = TensorHandle(np.zeros(block.block_shape, numpy_type(dtype)), dtype)
        if addresses.size:
            pointers = TensorHandle(addresses.ravel(), block.base.dtype)
            values.data[index] = self.create_load(pointers).data.reshape(addresses.shape)
        return values

    def create_tensor_pointer_store(self, block: Any, values: Any, checked: Any, *_: Any) -> None:
        addresses, index = _materialize_block(block, checked)
        if addresses.size:
            pointers = TensorHandle(addresses.ravel(), block.base.dtype)
            self.create_store(pointers, TensorHandle(values.data[index].ravel(), values.dtype))

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *hints: Any) -> None:
        target, mask = pointers.dtype, None if mask is None else mask.data
        if isinstance(target, TensorPointer):
            target.store(target.to_offsets(pointers.data), values.data, mask)
        else:
            _store_addresses(pointers.data, target, values.data, mask)
