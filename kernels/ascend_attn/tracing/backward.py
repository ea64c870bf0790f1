"""The backward pass of an operator, which can be traced, and raises when it runs."""

from typing import Any

import torch
from torch import Tensor

from ascend_attn.ops.gradients import refuse_gradient


@torch.library.custom_op("ascend_attn::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int]) -> Tensor:
    refuse_gradient()


@_no_gradient.register_fake
def _(gradient: Tensor, shape: list[int]) -> Tensor:
    return gradient.new_empty(shape)


def forward_only(op: Any) -> None:
    def keep_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        def shape(value: Any) -> Any:
            if isinstance(value, list) and any(map(torch.is_tensor, value)):
                return [*map(shape, value)]
            return value.shape if getattr(value, "requires_grad", False) else None

        ctx.shapes = [*map(shape, inputs)]

    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Any, ...]:
        def refused(shape: Any) -> Any:
            if isinstance(shape, list):
                return [*map(refused, shape)]
            return None if shape is None else _no_gradient(gradient, shape)

        return tuple(map(refused, ctx.shapes[: len(ctx.needs_input_grad)]))

    op.register_autograd(backward, setup_context=keep_shapes)
