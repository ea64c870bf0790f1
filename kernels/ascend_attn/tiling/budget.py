"""How much on-chip memory a tile needs, and how much it may have.

The needs are fitted to the memory plans of the Ascend compiler. A tile is counted in buffers of two
sizes, both float32 and both split by rows between a core's two vector units: its scores
[rows, keys] and its results [rows, v_head_dim].
"""

from collections.abc import Collection
from dataclasses import dataclass

from ascend_attn.chips import Chip
from ascend_attn.layers.geometry import Geometry
from ascend_attn.tiling.tiling import Tile

# The part of each memory that tiles may fill, by caution. Even the first leaves headroom, for gaps
# between buffers and for other builds of the compiler.
SHARES = (0.92, 0.5, 0.125)
SAFEST = len(SHARES) - 1
CUBE_BUFFER = 512 << 10  # L1, on every chip
_ACCUMULATOR = 128 << 10  # L0C. A5 has twice as much, and keeps two results there.

# Further buffers of scores, by field of `Scoring`. One that is not listed counts as the dearest.
_FREE = {"scale": 0.0, "sinks": 0.0, "key_bounds": 0.0}
_A2 = _FREE | {"first_key": 1, "softcap": 1, "inverse_softcap": 3, "alibi_slopes": 0}
_A2_QUANTIZED = _FREE | {"first_key": 1, "softcap": 4, "inverse_softcap": 6.5, "alibi_slopes": 9.5}
_A5 = _FREE | {"first_key": 8, "softcap": 1, "inverse_softcap": 2.5, "alibi_slopes": 8}
_A5 |= {"score_mod": 1, "mask_mod": 8}
_LIKE = {"request_slopes": "alibi_slopes"}


def largest_divisor(number: int, limit: int) -> int:
    return max(d for d in range(1, max(limit, 1) + 1) if number % d == 0)


def may_idle_a_unit(g: Geometry, chip: Chip) -> bool:
    """Whether the compiler may leave all rows to one vector unit, whatever the tiles."""
    return chip.registers and g.quantized and (g.head_dim | g.v_head_dim) % 32 > 0


@dataclass(frozen=True)
class Budget:
    chip: Chip
    caution: int = 0  # how many roomier budgets have failed on this device

    @property
    def vector_bytes(self) -> int:
        return int(SHARES[self.caution] * self.chip.unified_buffer)

    def holds(self, geometry: Geometry, tile: Tile) -> bool:
        cube_bytes = SHARES[self.caution] * CUBE_BUFFER
        in_cube = self._cube_need(geometry, tile) <= cube_bytes
        in_cube &= 4 * tile.height * geometry.v_head_dim <= SHARES[self.caution] * _ACCUMULATOR
        return in_cube and self._vector_need(geometry, tile, ()) <= self.vector_bytes

    def fitted(self, geometry: Geometry, tile: Tile, scoring: Collection[str]) -> Tile:
        """With shorter rounds, and then in more passes, until these fields of `Scoring` fit too."""
        # Batch-invariant results need one treatment for all tiles: that of the dearer kind.
        trial = tile._replace(kind="packed") if geometry.batch_invariant else tile
        room = max(self.vector_bytes, self._vector_need(geometry, trial, ()))  # for tuned tiles
        while self._vector_need(geometry, trial, scoring) > room:
            shorter = trial._replace(span=1)
            if trial.span > 1 and self._vector_need(geometry, shorter, scoring) <= room:
                trial = shorter
            elif trial.height >= 32 and trial.height % 4 == 0:  # or else a vector unit would idle
                trial = trial._replace(passes=2 * trial.passes)
            else:
                trial = shorter
                break
        return trial._replace(kind=tile.kind)

    def result_rows(self, rows: int, dim: int) -> int:
        """How many of these rows of results the join or the merge takes at once."""
        return largest_divisor(rows, self._elements(40) // dim)

    def written_rows(self, geometry: Geometry) -> int:
        """How many rows the cache write moves at once."""
        elements = self._elements(80 if geometry.quantized else 5 * geometry.dtype.itemsize)
        return elements // max(geometry.head_dim, geometry.v_head_dim)

    def _elements(self, bytes_each: int) -> int:
        return 1 << (self.vector_bytes // bytes_each).bit_length() - 1

    def _vector_need(self, g: Geometry, tile: Tile, scoring: Collection[str]) -> float:
        scores, results = 2 * tile.height * tile.keys, 2 * tile.height * g.v_head_dim
        costs = _A5 if self.chip.registers else _A2_QUANTIZED if g.quantized else _A2
        stands_in = "mask_mod" in scoring and not g.mask.sizes()  # for the user's bounds
        names = (*scoring, "first_key") if g.mask.hides_early_keys and not stands_in else scoring
        further = [costs.get(_LIKE.get(name, name), max(costs.values())) for name in names]
        casts = g.quantized * tile.keys * max(g.head_dim, g.v_head_dim) * g.dtype.itemsize
        gather = (tile.kind == "packed") * 1.5 * tile.height * g.head_dim * g.dtype.itemsize
        if self.chip.registers:  # it gives each stage of its pipeline buffers of its own
            copies = 2.5 + 3 * (tile.kind == "decode") + (g.dtype.itemsize == 4) + sum(further)
            need = max(3 * results + copies * scores + 0.75 * casts, gather)
            need *= 2.5 if may_idle_a_unit(g, self.chip) else 1
        else:
            copies = 3 + (tile.kind != "prefill" and tile.span > 1) + max(further, default=0)
            need = results + max(2.5 * results, copies * scores, 1.5 * casts, gather)
        return need + 20 * tile.height + 2048  # vectors with a number for each row or key

    def _cube_need(self, g: Geometry, tile: Tile) -> float:
        key_width = g.head_dim + g.rope_dim
        k, v = tile.keys * key_width, tile.keys * g.v_head_dim
        q, weights = tile.height * key_width, tile.span * tile.height * tile.keys
        if self.chip.registers:
            elements = (k + v) * (1.5 if g.quantized else 1) + max(k, v) + q + weights
        else:
            copies = 5 if tile.kind == "packed" else 2 * tile.span + 3 * g.quantized
            elements = max(tile.span * (k + v) + copies * q + weights, 2 * max(k, v))
        return elements * g.dtype.itemsize
