"""Memories as NumPy arrays. An address in global memory holds its tensor's number above bit 48."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ascend_attn.chips import Chip
from ascend_attn_bench.simulator.races import History
from ascend_attn_bench.simulator.scalars import DTYPES

SPACE_BITS = 48
NO_TENSOR = -1  # on-chip memory, or the workspace that the compiler adds to the arguments
BLOCK = 32  # bytes, to which on-chip buffers are aligned
POISON = 0xFF  # in every byte, this is NaN in each floating-point type


@dataclass(eq=False)
class Memory:
    bytes: np.ndarray
    history: History | None = field(default_factory=History)  # None where races are not sought


class Buffer(NamedTuple):
    """The part of a memory that a tile may touch."""

    name: str
    memory: Memory
    first: int
    end: int


class Tile(NamedTuple):
    """A `View`, at run time."""

    space: str
    element: str
    start: int
    origin: int
    end: float
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.element]


class Place:
    """The bytes of a tile that holds something. `start` is in the units of its addresses."""

    def __init__(self, buffer: Buffer, start: int, tile: Tile) -> None:
        self.buffer, self.tile, width = buffer, tile, tile.dtype.itemsize
        self.steps = [stride * width for stride in tile.strides]
        reach = [(size - 1) * step for size, step in zip(tile.sizes, self.steps, strict=True)]
        self.low = start + sum(each for each in reach if each < 0)
        self.high = start + sum(each for each in reach if each > 0) + width
        self.start = start
        if tile.element == "i1":
            self.low, self.high = self.low // 8, -(-self.high // 8)
        self.inside = (
            buffer.first <= self.low and self.high <= buffer.end and min((1, *tile.sizes)) > 0
        )
        if self.inside and tile.element == "i1":
            self.array = buffer.memory.bytes[self.low : self.high]
        elif self.inside:
            self.array = np.ndarray(tile.sizes, tile.dtype, buffer.memory.bytes, start, self.steps)

    def get(self) -> np.ndarray:
        return self._bits()[1] if self.tile.element == "i1" else self.array

    def put(self, values: Any) -> None:
        if self.tile.element == "i1":
            every, own = self._bits()
            own[...] = values
            self.array[...] = np.packbits(every, bitorder="little")
        else:
            self.array[...] = values

    def overlaps(self, other: "Place") -> bool:
        near = self.low < other.high and other.low < self.high
        return near and np.shares_memory(self.array, other.array)

    def _bits(self) -> tuple[np.ndarray, np.ndarray]:
        every = np.unpackbits(self.array, bitorder="little")
        return every, np.ndarray(self.tile.sizes, bool, every, self.start % 8, self.steps)


def scratch(name: str, size: int, tracked: bool = True) -> Buffer:
    memory = Memory(np.full(size, POISON, np.uint8), History() if tracked else None)
    return Buffer(name, memory, 0, size)


def core_memories(chip: Chip, cube: bool) -> dict[str, Buffer]:
    """By address space. Without a cube, a block of the program has one vector unit to itself."""
    first = {"ub0": scratch("the unified buffer", chip.unified_buffer)}
    if not cube:
        return first
    return first | {
        "ub1": scratch("the unified buffer", chip.unified_buffer),
        "cbuf": scratch("L1", 512 << 10),
        "cc": scratch("L0C", (256 if chip.registers else 128) << 10),
        "ssbuf": scratch("the shared counters", 3 << 10, tracked=False),  # they are polled
    }


class GlobalMemory:
    """The launch's tensors that are on the CPU. Two that share a storage share a Memory."""

    def __init__(self, arguments: list[tuple[str, Any]], *, copied: bool = False) -> None:
        """A `copied` one leaves the tensors as they are, and keeps no history."""
        self.names = [name for name, _ in arguments]
        self.buffers: dict[int, Buffer] = {}
        memories: dict[int, Memory] = {}
        for number, (name, value) in enumerate(arguments):
            if isinstance(value, torch.Tensor) and value.device.type == "cpu":
                storage, width = value.untyped_storage(), value.element_size()
                if storage.data_ptr() not in memories:
                    every = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                    memories[storage.data_ptr()] = (
                        Memory(every.copy(), None) if copied else Memory(every)
                    )
                last = sum(
                    (n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True)
                )
                first = int(value.storage_offset()) * width
                end = first + (last + 1) * width * (value.numel() > 0)
                self.buffers[number] = Buffer(name, memories[storage.data_ptr()], first, end)

    def locate(self, address: int) -> tuple[Buffer, int]:
        """The tensor that an address belongs to, and the address within that tensor's memory."""
        number = (address + (1 << SPACE_BITS - 1)) >> SPACE_BITS
        if number not in self.buffers:
            name = self.names[number] if number >= 0 else "the compiler's own arguments"
            raise ValueError(f"this needs the values of {name}, on the CPU")
        buffer = self.buffers[number]
        return buffer, buffer.first + address - (number << SPACE_BITS)
