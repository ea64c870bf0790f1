"""Follows PyTorch's allocations on any device, as an accelerator's allocator would report them."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values):
    return [
        leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)
    ]


class PeakMemory(TorchDispatchMode):
    """Bytes in the storages that were made under it: `held` now, and at the `peak`."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "vllm":  # written in Python: follow what it calls
            with self:
                cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return op.redispatch(cpu, *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for storage in _storages(result):
            if not any(storage is each for each in given):
                given.append(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)
