"""A plan: the work list of one step, in fixed buffers that all layers of a geometry share."""

from collections.abc import Sequence

import torch

from ascend_attn.arguments import (
    INT32,
    check_chip_reads,
    check_device,
    check_integer,
    check_rank,
    check_table,
    check_tensor,
)
from ascend_attn.chips import Chip, current_chip
from ascend_attn.device.attend.call import Scoring
from ascend_attn.device.attend.pipelined.diagonal import new_diagonal
from ascend_attn.device.plan.choice import most_room, most_tasks
from ascend_attn.device.plan.counts import SLICES, counts_size
from ascend_attn.device.plan.portions import portion_kernel
from ascend_attn.device.plan.prefixes import MATCHED_ROWS, SHARING_ROWS, match_kernel
from ascend_attn.device.plan.records import LSE_LANES, RECORD, Buffers
from ascend_attn.device.plan.tasks import COUNT, COUNT_AND_LIST, LIST, list_kernel
from ascend_attn.launch import launch
from ascend_attn.layers.geometry import Geometry
from ascend_attn.layers.mask import MAX_CONTEXT
from ascend_attn.mods import NO_MODS, Mods, tables_of
from ascend_attn.planning.constants import Constants, fit_constants, make_constants
from ascend_attn.planning.planned import PlannedBatch
from ascend_attn.planning.workspace import Scratch
from ascend_attn.tiling.budget import SAFEST, Budget
from ascend_attn.tiling.choice import variant_for
from ascend_attn.tiling.pipelined import BY_HAND
from ascend_attn.tiling.tiling import Tiling
from ascend_attn.tracing import tickets
from ascend_attn.tracing.operators import NOTHING, operator

MAX_TOKENS = 1 << 20
FEW_ROWS, _FEW_SLICES = 64, 4  # up to here, counting needs no launch of its own
_SLICE_ROWS = 8  # in a larger batch, while there are units to spare


class Plan:
    """Allocates once, for any batch of up to `max_rows` sequences and `max_tokens` queries.

    Calls that share a plan share its workspace, so they must run on one stream. Several plans
    can share one too: see `new_workspace`.
    """

    def __init__(
        self,
        geometry: Geometry,
        *,
        max_rows: int,
        max_tokens: int,
        device: torch.device | str,
        share_prefixes: bool = True,
        chip: Chip | None = None,
        tiling: Tiling | None = None,
        workspace: torch.Tensor | None = None,
    ) -> None:
        max_rows = check_integer("max_rows", max_rows)
        max_tokens = check_integer("max_tokens", max_tokens)
        for name, size in (("max_rows", max_rows), ("max_tokens", max_tokens)):
            if not 0 <= size <= MAX_TOKENS:
                raise ValueError(f"{name} must be from 0 to {MAX_TOKENS}, got {size}")
        check_device(torch.device(device))
        self.geometry = geometry
        self.ticket = tickets.issue(self)
        self.max_rows = max_rows
        self.max_tokens = max_tokens
        self.chip = chip or current_chip()
        check_chip_reads(geometry.kv_dtype, self.chip)
        variant = (tiling, Budget(self.chip)) if tiling else variant_for(geometry, self.chip)
        self.tiling, self.budget = variant
        self.constants = make_constants(geometry, self.tiling, self.budget)
        self._fitted: dict[tuple[object, ...], Constants] = {}
        self.options = dict(self.tiling.options) | (BY_HAND if self.constants.pipelined else {})
        self.may_share = bool(share_prefixes)
        self.share_prefixes = (
            self.may_share
            and self.constants.tiles[self.constants.prefix_shape].shares
            and self.budget.caution < SAFEST
        )
        self.batch: PlannedBatch | None = None
        self.device = torch.empty(0, device=device).device  # in its one spelling
        scratch = Scratch(workspace, self.device)
        self.ring = scratch.take_ring(self.constants, geometry.dtype)
        self._allocate(scratch)
        tile = self.constants.tiles[self.constants.prefill_shape]
        sizes = tile.rows, tile.keys, geometry.dtype, self.device
        self.diagonal = new_diagonal(*sizes) if tile.cube_masks else None

    @property
    def nbytes(self) -> int:
        """Device memory held, workspace included."""
        held = (
            *self.buffers,
            *(self.ring or ()),
            *(self.diagonal or ()),
            self._counts,
            self._matches,
        )
        return sum(buffer.nbytes for buffer in held if buffer is not None)

    def constants_for(self, scoring: Scoring, mods: Mods = NO_MODS) -> Constants:
        """With tiles that leave room for an attention call's changes to the scores."""
        form = *map(type, scoring), mods
        if form not in self._fitted:
            used = tuple(name for name, value in scoring._asdict().items() if value is not None)
            subject = self.constants, self.geometry, self.budget
            self._fitted[form] = fit_constants(*subject, used, mods)
        return self._fitted[form]

    @operator(NOTHING, "self", name="refresh_plan")
    def refresh(
        self,
        cu_seqlens_q: torch.Tensor,
        seqused_k: torch.Tensor,
        block_table: torch.Tensor | None,
        num_tokens: int,
        *,
        share_prefixes: bool | None = None,
        mod_tensors: Sequence[torch.Tensor] = (),
    ) -> None:
        """Plan a step in place, with no host read and no allocation.

        Where keys are not paged, pass cu_seqlens_k for seqused_k, and None for the table.
        `share_prefixes` overrides the plan's own setting for this step. `mod_tensors` are for
        `key_bounds` to read.
        """
        num_tokens = check_integer("num_tokens", num_tokens)
        rows = self._check_batch(cu_seqlens_q, seqused_k, block_table, num_tokens)
        if share_prefixes and not self.may_share:
            raise ValueError("this plan was made with share_prefixes=False, so it cannot share")
        max_keys, mask = MAX_CONTEXT, self.geometry.mask
        if block_table is not None:
            held = block_table.shape[1] * self.geometry.page_size
            max_keys = min(max_keys, mask.shard.position(held))
        read = {"cu_seqlens_q": cu_seqlens_q, self._lengths_name: seqused_k}
        bounded = mod_tensors if mask.key_bounds else ()
        tables = tables_of(self.constants.mods, bounded, self.device)
        batch = (cu_seqlens_q, seqused_k, num_tokens, max_keys)
        const, units = self.constants, self.chip.vector_cores
        matches = None
        sharing = self.share_prefixes and (share_prefixes is None or share_prefixes)
        self.batch = None  # until the last launch, since any of them can fail
        if block_table is not None and sharing:
            read["block_table"] = block_table
            matches = self._matches
            matched = min(rows, SHARING_ROWS.value)
            programs = min(max(-(-matched // MATCHED_ROWS.value), 1), units)
            table = (block_table, block_table.stride(0))
            launch(match_kernel, programs, *batch, matched, *table, matches, const)
        few = rows <= FEW_ROWS
        slices = min(max(rows, 1), _FEW_SLICES) if few else rows // _SLICE_ROWS
        programs = min(slices + 1, units, SLICES.value)
        lists = (matches, self._counts, self.buffers, self.capacity, self.max_tokens, self._room)
        for job in (COUNT_AND_LIST,) if few else (COUNT, LIST):
            launch(list_kernel, programs, *batch, rows, *lists, job.value, tables, const)
        launch(portion_kernel, self.chip.cores, self.buffers, self.capacity, const)
        self.batch = PlannedBatch(read, bounded, rows, num_tokens, block_table)

    @property
    def _lengths_name(self) -> str:
        return "seqused_k" if self.geometry.paged else "cu_seqlens_k"

    def _check_batch(
        self,
        cu_seqlens_q: torch.Tensor,
        lengths: torch.Tensor,
        block_table: torch.Tensor | None,
        num_tokens: int,
    ) -> int:
        """Returns the number of rows."""
        paged, name = self.geometry.paged, self._lengths_name
        for label, vector in (("cu_seqlens_q", cu_seqlens_q), (name, lengths)):
            check_rank(label, vector, ("rows",))
            check_tensor(label, vector, vector.shape, INT32, self.device)
        rows = lengths.shape[0] if paged else max(lengths.shape[0] - 1, 0)
        if cu_seqlens_q.shape[0] <= rows:
            raise ValueError(
                f"cu_seqlens_q needs {rows + 1} entries for the {rows} rows of {name}, "
                f"got {cu_seqlens_q.shape[0]}"
            )
        if paged:
            check_table(block_table, (rows, 0), self.device)
        elif block_table is not None:
            raise ValueError("this plan is for keys that are not paged, but got a block_table")
        if rows > self.max_rows or not 0 <= num_tokens <= self.max_tokens:
            raise ValueError(
                f"this plan holds up to {self.max_rows} rows and {self.max_tokens} tokens, "
                f"got {rows} and {num_tokens}"
            )
        return rows

    def _allocate(self, scratch: Scratch) -> None:
        const, tiles, device = self.constants, len(self.constants.tiles), self.device
        tallest = max(tile.rows for tile in const.tiles)
        sharing_rows = min(self.max_rows, SHARING_ROWS.value) if self.share_prefixes else 0
        self.capacity = most_tasks(const, self.max_rows, self.max_tokens, sharing_rows)

        def records(*shape: int, size: int = RECORD.value) -> torch.Tensor:
            return torch.empty(*shape, size, dtype=torch.int32, device=device)

        self._counts = records(SLICES.value, size=counts_size(tiles))
        matched = SHARING_ROWS.value if self.share_prefixes else 0
        self._matches = torch.zeros(3, matched, dtype=torch.float32, device=device)

        widths = const.v_head_dim, LSE_LANES.value
        fixed = const.portion_rows + tallest
        held = (scratch.result_bytes // (4 * sum(widths)) - fixed) // const.q_heads
        # When the workspace is full, sequences take tiles that need none of it. A batch too small
        # for a prefill tile has no such choice, so it always fits.
        least, most = (
            most_room(const, tokens, sharing_rows)
            for tokens in (self.tiling.prefill, self.max_tokens)
        )
        self._room = min(max(held, least), most)
        rows = fixed + self._room * const.q_heads

        slots = self._room // 2 if self.share_prefixes else 0
        members = (self.max_tokens + slots) * const.packed_heads + tallest
        self.buffers = Buffers(
            records(tiles, 1 + self.capacity),
            records(const.cores, tiles),
            records(1 + self.max_rows),
            torch.arange(members, dtype=torch.int32, device=device) // const.packed_heads,
            torch.zeros(members, dtype=torch.int32, device=device),
            torch.zeros(members, dtype=torch.int32, device=device),
            records(max(sharing_rows, 1)),
            torch.arange(const.keys, dtype=torch.float32, device=device),
            *(scratch.take(rows, width) for width in widths),
        )
