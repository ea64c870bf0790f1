"""What a plan's last refresh read, so that the host can refuse a call with any other batch."""

from collections.abc import Sequence

from torch import Tensor

from ascend_attn.arguments import check_table


class PlannedBatch:
    """Compares addresses and PyTorch's counts of writes, and so reads nothing on the device.

    It keeps the tensors alive, since a new one could otherwise take a planned one's address.
    """

    def __init__(
        self,
        read: dict[str, Tensor],
        mod_tensors: Sequence[Tensor],
        rows: int,
        tokens: int,
        table: Tensor | None,
    ) -> None:
        read = read | _by_name(mod_tensors)
        self.rows, self.tokens = rows, tokens
        self._table_shape = None if table is None else (rows, table.shape[1])
        self._read = [(name, tensor, _writes(tensor)) for name, tensor in read.items()]

    def check(self, q: Tensor, mod_tensors: Sequence[Tensor], **batch: Tensor) -> None:
        """`batch` holds the call's offsets, lengths and block table, by name."""
        if self.tokens > q.shape[0]:
            raise ValueError(f"the plan is for {self.tokens} tokens, but q has {q.shape[0]}")
        if self._table_shape:
            check_table(batch["block_table"], self._table_shape, q.device)
        batch |= _by_name(mod_tensors)
        for name, planned, writes in self._read:
            if batch.get(name) is not planned:
                self._check_view(name, batch.get(name), planned)
            if writes is not None and planned._version != writes:
                raise ValueError(
                    f"{name} was written after the plan's last refresh: refresh the plan again"
                )

    def _check_view(self, name: str, given: Tensor | None, planned: Tensor) -> None:
        if not isinstance(given, Tensor) or _place(given) != _place(planned):
            raise ValueError(
                f"{name} is not the tensor that the plan was last refreshed with: "
                "pass that one, or refresh the plan with this one"
            )
        if name.startswith("mod_"):
            if given.shape != planned.shape:
                raise ValueError(f"the plan is for another shape of {name}: refresh it")
            return
        # The lengths set the number of rows. The other two may be longer.
        rows = len(given) - name.startswith("cu_")
        if rows < self.rows or (rows > self.rows and name.endswith("_k")):
            raise ValueError(f"the plan is for {self.rows} rows, but {name} has {rows}")


def _by_name(mod_tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"mod_tensors[{index}]": tensor for index, tensor in enumerate(mod_tensors)}


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.data_ptr(), tensor.stride()


def _writes(tensor: Tensor) -> int | None:
    """PyTorch keeps no count for a tensor that was made in inference mode."""
    return None if tensor.is_inference() else tensor._version
