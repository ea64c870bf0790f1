"""The Ascend chips that we plan and tile for, and which one is at hand."""

import functools
import os
from dataclasses import dataclass, replace

from ascend_attn.runtime import device_type


@dataclass(frozen=True)
class Chip:
    name: str
    arch: str  # the compiler's target
    cores: int  # AI cores: one cube unit and two vector units each
    unified_buffer: int  # bytes per vector unit
    fp8: bool = False
    registers: bool = False  # whether its vector units compute in registers, not in the buffer

    @property
    def vector_cores(self) -> int:
        return 2 * self.cores


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("910B2", "Ascend910B2", 24, 192 << 10),
        Chip("910B3", "Ascend910B3", 20, 192 << 10),
        Chip("910B4", "Ascend910B4", 20, 192 << 10),
        Chip("A3", "Ascend910_9391", 24, 192 << 10),
        Chip("A5", "Ascend950PR_9589", 32, 248 << 10, fp8=True, registers=True),
    )
}

# Device names by prefix. The first match gives the family, whose tiles the device then uses.
_FAMILIES = (
    ("Ascend910B1", "910B2"),
    ("Ascend910B2", "910B2"),
    ("Ascend910B3", "910B3"),
    ("Ascend910B4", "910B4"),
    ("Ascend910_93", "A3"),
    ("Ascend910_95", "A5"),
    ("Ascend950", "A5"),
)


def chip_named(name: str) -> Chip:
    """Look a chip up in any letter case."""
    chip = CHIPS.get(name.strip().upper())
    if chip is None:
        raise ValueError(f"unknown chip {name!r}: choose one of {', '.join(CHIPS)}")
    return chip


def current_chip() -> Chip:
    """The NPU in use or, without one, the chip that ASCEND_ATTN_CHIP names."""
    if device_type() == "npu":
        return _installed_chip()
    try:
        return chip_named(os.environ.get("ASCEND_ATTN_CHIP") or "910B3")
    except ValueError as error:
        raise ValueError(f"ASCEND_ATTN_CHIP: {error}") from None


@functools.cache
def _installed_chip() -> Chip:
    """As Triton's driver sees it, since NPU_DEVICE_LIMIT takes cores from Triton alone."""
    import triton

    driver = triton.runtime.driver.active
    arch = driver.get_current_target().arch
    cores = driver.utils.get_device_properties(driver.get_current_device())["num_aicore"]
    for prefix, name in _FAMILIES:
        if arch.startswith(prefix):
            return replace(CHIPS[name], arch=arch, cores=cores)
    raise RuntimeError(f"ascend-attn supports {', '.join(CHIPS)}, but this NPU is {arch}")
