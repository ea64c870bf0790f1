"""The tile sizes of a layer."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from ascend_attn.layers.geometry import Geometry

Kind = Literal["decode", "packed", "prefill"]
Schedule = Literal["pipelined", "automatic"]
SCHEDULES = get_args(Schedule)


class Form(NamedTuple):
    """A width for which the pipelined schedule's softmax is compiled."""

    steps: int
    masked: bool  # then it also takes shorter rounds
    rows: int  # in each strip


class Tile(NamedTuple):
    """A way to fill the cube with queries: row r is token r // heads, head r % heads.

    A decode tile is one token by many heads, and a prefill tile is many tokens by one head.
    Both are plain strided blocks of q and of the output. A packed tile holds the heads of one
    KV head for several tokens; it gathers its queries, and the join writes its output.
    """

    kind: Kind
    rows: int
    keys: int  # in each step
    span: int = 1  # steps in each round of its loop
    passes: int = 1  # that attention makes over its rows, to fit its buffers
    # The rest place it in a layer and in its plan.
    tokens: int = 1
    heads: int = 1
    kv_heads: int = 1  # that its heads span
    visits: int = 1  # steps for each key tile: 1, or one for each KV head
    direct: bool = True  # whether a whole result can go straight to the output
    tall: bool = False  # whether starting and storing it takes about as long as a step
    shares: bool = False  # whether it takes shared prefixes, and so rows of several requests
    slides: bool = False  # whether it moves back at the end of q, or else is cut off there
    joined: int = 0  # tokens that the join takes at once, or 0 for some heads of one token
    blocks: int = 1  # tiles side by side that cover all query heads
    uncut_steps: int = 0  # a task of up to so many steps is never cut between cores
    portion_row: int = 0  # where the workspace holds its cut pieces: two tiles for each portion
    # For the pipelined schedule alone
    forms: tuple[Form, ...] = ()  # masked ones, widest first, then the others, widest last
    loads_early: bool = False  # whether there is room to load a result while the softmax works
    staged: bool = False  # whether the cube gets its queries from the vector units
    cube_masks: bool = False  # whether the cube masks the causal diagonal
    apart: bool = False  # whether its second product has buffers of its own in the cube
    buffers: int = 2  # in the cube, for each operand that a step loads
    value_parts: int = 1  # into which the cube cuts the channels of the values

    @property
    def paired(self) -> bool:
        """Whether it is packed with two KV heads. Each has half of its rows, in one run."""
        return self.kind == "packed" and self.kv_heads == 2

    @property
    def height(self) -> int:
        """Rows in each pass."""
        return self.rows // self.passes


@dataclass(frozen=True)
class Tiling:
    """The heights of a layer's tiles, in query rows, and what they have in common."""

    decode: int  # the most heads in a decode tile, or 0 for no such tile
    packed: tuple[int, ...]  # ascending
    prefill: int
    keys: int  # per step; it divides the page size
    span: int = 1  # steps in each round of the softmax
    tall_span: int = 1  # the same, for decode and packed tiles taller than the first packed one
    options: tuple[tuple[str, Any], ...] = ()  # for the Ascend compiler
    schedule: Schedule = "automatic"

    def __post_init__(self) -> None:
        sizes = (self.decode or 16, *self.packed, self.prefill, self.keys)
        if not all(type(size) is int and 0 < size <= 512 and size % 16 == 0 for size in sizes):
            raise ValueError(f"tile sizes must be multiples of 16 up to 512, got {self}")
        if not all(type(span) is int and 1 <= span <= 64 for span in (self.span, self.tall_span)):
            raise ValueError(f"spans must be from 1 to 64, got {self}")
        if not self.packed or list(self.packed) != sorted(set(self.packed)):
            raise ValueError(f"packed tile heights must ascend, got {self.packed}")
        if self.schedule not in SCHEDULES:
            raise ValueError(f"a schedule is {' or '.join(SCHEDULES)}, got {self.schedule!r}")

    def check_for(self, geometry: Geometry) -> None:
        if geometry.page_size % self.keys:
            raise ValueError(f"{self.keys} keys a step do not divide pages of {geometry.page_size}")
        uniform = not self.decode and self.packed == (self.prefill,)
        # Under a window, a round's key tiles would depend on where the query tile starts.
        if geometry.batch_invariant and (
            not uniform or (geometry.mask.hides_early_keys and self.span > 1)
        ):
            raise ValueError(
                f"batch-invariant results need tiles of one height, and with a window "
                f"a span of 1, got {self}"
            )
