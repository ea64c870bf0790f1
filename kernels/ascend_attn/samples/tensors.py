"""Small makers of tensors for the samples."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def normal(seed: Iterable[int], *shape: int) -> Tensor:
    """Unit normal values. A longer first axis only adds to them. No global generator is used."""
    generator = np.random.default_rng([part % 2**32 for part in seed])
    return torch.from_numpy(generator.standard_normal(shape, dtype=np.float32))


def poison(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.full(shape, torch.nan if dtype.is_floating_point else 127, dtype=dtype)


def int32(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list):
        return [moved(each, device) for each in value]
    return value.to(device) if isinstance(value, Tensor) else value
