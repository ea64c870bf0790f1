"""The constants of the model, in cycles unless a name says otherwise.

Sources, spelt out in docs/estimate.md:
[platform] CANN's platform files, in hicann/runtime
[fusion]   the fitted costs in CANN's graph-autofusion
[triton]   the cost model and 950PR microbenchmarks in triton-lang/triton-ascend
[pto]      the cost model in hw-native-sys/pto-isa
[vendor]   the tables of msopmodeling 26.3.0; for bandwidth, with every core busy
[assumed]  nothing published was found
"""

from dataclasses import dataclass
from typing import NamedTuple

from ascend_attn.chips import Chip


class L2(NamedTuple):
    """The cache that all cores share. Reads and writes do not slow each other."""

    size: int  # bytes [platform]
    # Per second in all, if only cube units move data, and if only vector units do [vendor]
    read_gigabytes: tuple[int, int]
    write_gigabytes: tuple[int, int]


@dataclass(frozen=True)
class Hardware:
    gigahertz: float  # [platform]
    hbm_gigabytes: float  # per second, nominal, shared by all cores
    l2: L2
    # Bytes per cycle on each core's paths [platform]
    l2_read: int = 110
    l2_write: int = 86  # from the cube
    vector_write: int = 64
    l1_to_l0a: int = 512
    l1_to_l0b: int = 256
    on_chip: int = 128  # among L1, L0C and the unified buffer
    dma_latency: int = 497  # to or from global memory: [fusion], and [triton] on A5
    cross_core_flag: int = 200  # [assumed] through a scheduler; on A5, direct


_L2_OF_20 = L2(192 << 20, (4715, 4815), (3441, 3993))  # cores: the tables of the 910B3
_L2_OF_24 = L2(192 << 20, (4937, 5262), (3751, 4798))  # of the 910B1
_L2_OF_A5 = L2(128 << 20, (5143, 5478), (5935, 5879))
HARDWARE = {
    "910B2": Hardware(1.8, 1600, _L2_OF_24),
    "910B3": Hardware(1.8, 1600, _L2_OF_20),
    "910B4": Hardware(1.5, 800, _L2_OF_20._replace(size=96 << 20)),
    "A3": Hardware(1.85, 1600, _L2_OF_24),
    "A5": Hardware(1.65, 1600, _L2_OF_A5, 100, 100, 128, 256, dma_latency=174, cross_core_flag=50),
}

LAUNCH = 300 + 1575 + 497  # [fusion] the heads of a kernel, its first load and its last store
LAUNCH_PER_UNIT = 32.72  # [fusion]

LOAD_SETUP, STORE_SETUP = 27, 12  # [fusion]
BURST_BYTES = 128  # [assumed] a shorter run of neighbouring bytes takes as long as this
GATHER_SETUP, GATHER_PER_ELEMENT = 457, 1  # [triton] on A5's SIMT threads

SCALAR_OP = 1  # [assumed]
SCALAR_ACCESS = 10  # [assumed] to the data cache or the unified buffer
SCALAR_MISS = 200  # [triton] a load that misses the data cache
SCALAR_COPY = 22  # per element: a load of 17 from the unified buffer [vendor], and 5 instructions
SCALAR_LINE_BYTES = 64
ISSUE = 20  # [assumed] the scalar code that sets up one cube, vector or DMA instruction

CUBE_SETUP = 20  # [triton]; then one cycle for each 16 x 16 x 32 bytes, and two in float32 [pto]
L0_HALF_BYTES = 32 << 10  # [platform] L0A and L0B are filled half at a time

# A2 and A3: each instruction works on the unified buffer. Cycles per 256 bytes [fusion]
VECTOR_SETUP = 22
VECTOR_UNARY, VECTOR_BINARY, VECTOR_ROW_REDUCE = 1.0, 1.35, 7.0
VECTOR_SLOWER = {
    **{"vexp": 2.0, "vln": 2.0, "vsqrt": 2.0, "vcmp": 2.0, "vsel": 1.5, "vdiv": 2.9},
    **{"vtanh": 10.0, "vgather": 12.0},
}

# A5: instructions are fused into functions over registers. Cycles per register [triton]
FUNCTION_SETUP = 23 + 12  # [pto]
REGISTER_OP, REGISTER_LOAD, REGISTER_STORE = 0.5, 0.5, 1.0  # [pto] for loads and stores
REGISTER_SLOWER = {
    **{"vmul": 1.0, "vmuls": 1.0, "vtruncf": 1.0, "vextf": 1.0, "reduction": 1.0},
    **{"vexp": 3.5, "vexpdif": 3.5, "vdiv": 3.5, "vln": 4.0, "vsqrt": 3.5},
}


class Ceilings(NamedTuple):
    bandwidth: float  # bytes per second
    cube_flops: float  # per second, in 16-bit types


def ceilings(chip: Chip) -> Ceilings:
    hardware = HARDWARE[chip.name]
    return Ceilings(hardware.hbm_gigabytes * 1e9, chip.cores * hardware.gigahertz * 1e9 * 2 * 16**3)
