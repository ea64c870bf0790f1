"""Under speculation, vllm-ascend waits in each step to learn how many drafts were rejected.

It skips the wait for some backends that read lengths on the device. Ours all do.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.linear_attn import LinearAttentionMetadataBuilder
from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder
from vllm_ascend.attention.fa_v1 import AscendFlashAttentionBackend
from vllm_ascend.worker.v2.model_runner import NPUModelRunner

from ascend_attn_vllm.ascend.attention import InPlaceOfFlash, InPlaceOfFlash3
from ascend_attn_vllm.builder import SharedBuilder

# The builders of recurrent layers read only a bound on the lengths, which needs no wait.
_NEED_NO_WAIT = (
    SharedBuilder,
    GDNAttentionMetadataBuilder,
    LinearAttentionMetadataBuilder,
    BaseMambaAttentionMetadataBuilder,
)


class _Flash3(InPlaceOfFlash3):
    """Stock knows this backend by name, since importing it takes an optional package."""

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return "vllm_ascend.attention.flash_attention_v3", "AscendFlashAttentionBackend"


_REPLACED = {InPlaceOfFlash: AscendFlashAttentionBackend, InPlaceOfFlash3: _Flash3}


@functools.cache
def skip_host_wait() -> None:
    """Wherever no builder needs it, and wherever stock would have."""
    stock_initialize = NPUModelRunner.initialize_spec_cpu_length_sync
    stock_can_skip = NPUModelRunner._can_skip_spec_cpu_length_sync

    def initialize(runner: Any) -> None:
        with _stock_backends(runner):
            stock_initialize(runner)
            skip = stock_can_skip(runner) or _needs_no_wait(runner)
        if skip and runner.speculator is not None:
            runner.num_computed_tokens_stream.synchronize()  # no one will wait for an earlier copy
        runner._can_skip_spec_cpu_length_sync = lambda: skip

    NPUModelRunner.initialize_spec_cpu_length_sync = initialize


def _groups(runner: Any) -> list[Any]:
    kinds = (*runner.attn_groups, *getattr(runner.speculator, "attn_groups", ()))
    return [group for kind in kinds for group in kind]


def _needs_no_wait(runner: Any) -> bool:
    builders = [builder for group in _groups(runner) for builder in group.metadata_builders]
    content = all(isinstance(builder, _NEED_NO_WAIT) for builder in builders)
    return bool(builders) and content and not runner.sync_spec_pp_cpu_counts


@contextmanager
def _stock_backends(runner: Any) -> Iterator[None]:
    """Meanwhile the runner shows the backends that stock had chosen, by which stock decides."""
    drafts = getattr(runner.speculator, "attn_backends", {})
    with ExitStack() as stack:
        stack.enter_context(patch.dict(drafts, {n: _REPLACED.get(b, b) for n, b in drafts.items()}))
        for group in _groups(runner):
            stock = _REPLACED.get(group.backend, group.backend)
            stack.enter_context(patch.object(group, "backend", stock))
        yield
