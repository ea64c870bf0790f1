"""One step of a group of layers, as the builder hands it to them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ascend_attn import Plan
from ascend_attn.repeats import Repeats


@dataclass(kw_only=True)
class Metadata:
    """Each tensor is a view of a buffer of the runner."""

    plans: dict[str, Plan]  # by layer name
    repeats: Repeats  # the layers' checked calls, which last as long as the builder
    cu_seqlens_q: torch.Tensor
    seqused_k: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    num_tokens: int
    gathered: bool = False  # whether the slots are those of all ranks that split the prompts
    mod_tensors: tuple[torch.Tensor, ...] = ()  # the spans of images, if a layer has them
    # For each plan, the layer that refreshes it, or None if the builder has
    planners: dict[Plan, str | None] = field(default_factory=dict)

    @property
    def batch(self) -> dict[str, Any]:
        """As keyword arguments of paged attention."""
        return {name: getattr(self, name) for name in ("cu_seqlens_q", "seqused_k", "block_table")}

    def plan_for(self, layer: str) -> Plan:
        """The first layer to ask for a plan refreshes it, so that a graph holds the refresh too.

        It does so in every pass, since vLLM warms up and captures with the same metadata.
        """
        plan = self.plans[layer]
        if self.planners.setdefault(plan, layer) == layer:
            self.refresh(plan)
        return plan

    def refresh(self, plan: Plan) -> None:
        if plan.geometry.paged:
            batch = self.cu_seqlens_q, self.seqused_k, self.block_table, self.num_tokens
            plan.refresh(*batch, mod_tensors=self.mod_tensors)
        else:
            offsets = self.cu_seqlens_q[: self.seqused_k.shape[0] + 1]
            plan.refresh(offsets, offsets, None, self.num_tokens)

    def repeat_attention(
        self, layer: str, call: Callable[[], object], cache: object, **rows: torch.Tensor
    ) -> None:
        """Make a layer's call of paged attention, whose checks run only the first time."""
        tokens = rows["q"].shape[0]
        fits = self.num_tokens <= tokens == rows["out"].shape[0]  # or else `call` raises
        name = layer, self.plans[layer], fits
        self.repeats.run(name, call, cache, tokens, table=self.block_table, **rows)
