"""Attention and paged-KV kernels in Triton for Ascend NPUs."""

import importlib.util
from types import ModuleType

from ascend_attn import runtime

if runtime.device_type() == "cpu":  # before any kernel is defined
    from ascend_attn.interpreter import mend

    mend()

from ascend_attn import reference
from ascend_attn.layers.geometry import Geometry
from ascend_attn.ops.attention import (
    mla_attention,
    paged_attention,
    plan_attention,
    varlen_attention,
)
from ascend_attn.ops.cache import reshape_and_cache
from ascend_attn.ops.merge import merge_attn_states
from ascend_attn.planning.plan import Plan
from ascend_attn.planning.workspace import new_workspace

__all__ = [
    "Geometry",
    "Plan",
    "merge_attn_states",
    "mla_attention",
    "new_workspace",
    "paged_attention",
    "plan_attention",
    "reference",
    "reshape_and_cache",
    "varlen_attention",
]


def __getattr__(name: str) -> ModuleType:
    """Load a module such as `ascend_attn.validate` when it is first used."""
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
