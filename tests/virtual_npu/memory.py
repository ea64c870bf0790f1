"""Device memory: host memory behind storages whose device is the NPU."""

import weakref

import torch

from tests.virtual_npu import stream

POISON = 0xFF  # NaN in every floating-point type
_allocations = weakref.WeakValueDictionary()  # by address


def allocate(size):
    """Return the host's storage for a new allocation, which is freed with its last reference."""
    storage = torch.UntypedStorage(size, device="cpu").fill_(POISON)
    _allocations[storage.data_ptr()] = storage
    stream.retain_in_graph_pool(storage)
    return storage


def resolve_address(address):
    """Return a CPU tensor of the bytes from `address` to the end of its allocation."""
    for start, storage in list(_allocations.items()):
        if start <= address < start + storage.nbytes():
            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)[address - start :]
    raise RuntimeError(f"address {address:#x} is not in an allocation of the NPU")


def allocate_storage(size):
    host = allocate(size)
    device = torch.device("npu", 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, size)
    storage.host = host
    return storage


def get_host_alias(tensor):
    """Return a CPU tensor on the memory of an NPU tensor."""
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if not tensor.numel():
        return alias.resize_(tensor.shape)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return alias.set_(tensor.untyped_storage().host, *layout)
