"""Finds, in the interpreter, the memory faults that only hardware would otherwise show."""

import weakref
from collections import defaultdict

import numpy as np
import torch


class MemoryFault(AssertionError):
    pass


def named_tensors(name, value):
    """The tensors in a kernel's argument, which may be a (named) tuple."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, tuple):
        for field, member in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from named_tensors(f"{name}.{field}", member)


def _shadow(tensor, dtype):
    """One zero for each element of the tensor's storage. Untouched parts take no memory."""
    return np.zeros(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype)


class _Argument:
    def __init__(self, name, tensor):
        self.name, self.tensor, self.first = name, tensor, tensor.storage_offset()
        self.storage = (tensor.untyped_storage().data_ptr(), tensor.itemsize)
        # The units of a core pass tiles through it, and load stale ones that they then discard.
        self.in_ring = name.startswith("ring.")
        axes = zip(tensor.stride(), tensor.shape, strict=True)
        self.axes = sorted(((step, n) for step, n in axes if n > 1 and step), reverse=True)
        self.span = 1 + sum(step * (n - 1) for step, n in self.axes) if tensor.numel() else 0

    def in_gaps(self, offsets):
        """Whether any offset falls between the elements of a strided view."""
        if self.span <= self.tensor.numel():
            return False
        for step, n in self.axes:
            offsets = offsets - step * np.minimum(offsets // step, n - 1)
        return offsets.any()


class MemoryCheck:
    """A watcher for the interpreter, which runs a launch's programs one after another."""

    def __init__(self):
        self._written = weakref.WeakKeyDictionary()

    def treat_as_unwritten(self, tensor):
        """From now on, a kernel may load only those parts of this storage that one has stored."""
        self._written[tensor.untyped_storage()] = _shadow(tensor, bool)

    def begin(self, kernel, arguments):
        self._kernel, self._program = kernel, 0
        named = (pair for name, value in arguments.items() for pair in named_tensors(name, value))
        self._arguments = {id(tensor): _Argument(name, tensor) for name, tensor in named}
        self._writers = {}  # by storage: one more than the program that stored each element
        self._loads = defaultdict(list)  # by storage: what the running program has loaded
        self._loaded_before = {}  # by storage: what earlier programs loaded

    def load(self, program, tensor, offsets, mask):
        argument, places = self._places(program, tensor, offsets, mask)
        writers = self._writers.get(argument.storage)
        if writers is not None and not argument.in_ring and writers[places].any():
            self._fail(argument, "loads what this launch stored")
        written = self._written.get(tensor.untyped_storage())
        if written is not None and not argument.in_ring and not written[places].all():
            self._fail(argument, "loads workspace that was never written")
        self._loads[argument].append(places)

    def store(self, program, tensor, offsets, mask, values):
        argument, places = self._places(program, tensor, offsets, mask)
        if argument.in_gaps(places - argument.first):
            self._fail(argument, "stores between the elements of its tensor")
        if argument.storage not in self._writers:
            self._writers[argument.storage] = _shadow(tensor, np.uint16)
        writers = self._writers[argument.storage]
        if ((earlier := writers[places]).any()) and (
            (earlier != 0) & (earlier != program + 1)
        ).any():
            self._fail(argument, "stores where another program stored")
        loaded = self._loaded_before.get(argument.storage)
        if loaded is not None and loaded[places].any():
            self._fail(argument, "stores what another program loaded")
        if _lanes_disagree(places, values.ravel() if mask is None else values[mask]):
            self._fail(argument, "stores different values to one address at once")
        writers[places] = program + 1
        if (written := self._written.get(tensor.untyped_storage())) is not None:
            written[places] = True

    def _places(self, program, tensor, offsets, mask):
        """Where the live lanes lie in the storage. All lanes must be inside the tensor."""
        if program != self._program:
            self._retire_program()
            self._program = program
        argument = self._arguments[id(tensor)]
        farthest = offsets.item() % 2**64 if offsets.size == 1 else offsets.view(np.uint64).max()
        if farthest >= argument.span:
            stray = offsets[(offsets < 0) | (offsets >= argument.span)][0]
            self._fail(argument, f"has a lane outside its tensor: {stray} of {argument.span}")
        places = offsets.ravel() if mask is None else offsets[mask]
        return argument, places + argument.first if argument.first else places

    def _retire_program(self):
        for argument, loads in self._loads.items():
            if argument.storage not in self._loaded_before:
                self._loaded_before[argument.storage] = _shadow(argument.tensor, bool)
            for places in loads:
                self._loaded_before[argument.storage][places] = True
        self._loads.clear()

    def _fail(self, argument, fault):
        raise MemoryFault(f"{self._kernel}, program {self._program}, {argument.name}: {fault}")


def _lanes_disagree(places, values):
    if len(places) < 2 or (places[1:] > places[:-1]).all():
        return False
    order = np.argsort(places, kind="stable")
    places, bits = places[order], values[order].view(f"u{values.itemsize}")
    return ((places[1:] == places[:-1]) & (bits[1:] != bits[:-1])).any()
