"""The chip is found through triton-ascend's own driver, from what a device reports."""

from types import SimpleNamespace

import pytest
import torch
import triton

from ascend_attn import chips
from ascend_attn.chips import CHIPS, current_chip
from tests.kernels.support import interpreted

pytestmark = interpreted

# Names and AI cores from CANN's platform files, and the family whose tiles each takes.
PARTS = {
    "Ascend910B1": (24, "910B2"),
    "Ascend910B2": (24, "910B2"),
    "Ascend910B2C": (24, "910B2"),
    "Ascend910B3": (20, "910B3"),
    "Ascend910B4": (20, "910B4"),
    "Ascend910B4-1": (20, "910B4"),
    "Ascend910_9362": (20, "A3"),
    "Ascend910_9372": (20, "A3"),
    "Ascend910_9382": (24, "A3"),
    "Ascend910_9391": (24, "A3"),
    "Ascend950PR_9579": (28, "A5"),
    "Ascend950PR_9589": (32, "A5"),
    "Ascend950PR_9599": (36, "A5"),
    "Ascend950DT_9582": (32, "A5"),
    "Ascend950DT_95A1": (36, "A5"),
}


@pytest.fixture
def install(monkeypatch):
    """Only the two calls into native code are stand-ins."""
    from triton.backends.ascend.driver import NPUDriver, NPUUtils

    def install(name, cores):
        properties = SimpleNamespace(cube_core_num=cores, vector_core_num=2 * cores)
        npu = SimpleNamespace(current_device=lambda: 0, get_device_properties=lambda _: properties)
        driver = object.__new__(NPUDriver)
        driver.utils = object.__new__(NPUUtils)
        driver.utils.npu_utils_mod = SimpleNamespace(get_arch=lambda: name)
        monkeypatch.setattr(torch, "npu", npu, raising=False)
        monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
        monkeypatch.setattr(chips, "device_type", lambda: "npu")

    chips._installed_chip.cache_clear()
    yield install
    chips._installed_chip.cache_clear()


@pytest.mark.parametrize("name", PARTS)
def test_each_part_has_its_own_cores_and_its_familys_tiles(install, name):
    cores, family = PARTS[name]
    install(name, cores)
    chip = current_chip()
    assert (chip.name, chip.arch, chip.cores, chip.fp8) == (family, name, cores, family == "A5")


def test_a_limited_device_is_planned_for_the_cores_that_triton_launches(install, monkeypatch):
    install("Ascend910B3", 20)
    monkeypatch.setenv("NPU_DEVICE_LIMIT", "14,28")
    assert (current_chip().cores, current_chip().vector_cores) == (14, 28)


@pytest.mark.parametrize("name", ["Ascend310P3", "Ascend910B", "Ascend910ProB"])
def test_other_parts_are_refused_by_name(install, name):
    install(name, 8)
    with pytest.raises(RuntimeError, match=f"this NPU is {name}$"):
        current_chip()


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_each_entry_is_one_real_part(chip):
    assert PARTS[chip.arch] == (chip.cores, chip.name)
