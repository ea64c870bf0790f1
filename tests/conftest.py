"""Settings for the whole suite."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import ascend_attn.runtime  # noqa: F401  (chooses Triton's mode before any test imports it)

# Whatever tiles or chip the user has chosen, the tests take the built-in ones.
os.environ["XDG_CONFIG_HOME"] = str(Path(__file__).with_name("no-such-folder"))
for name in ("TILES", "CHIP", "SELF_CHECK", "SCHEDULE", "PREFILL"):
    os.environ.pop(f"ASCEND_ATTN_{name}", None)

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=200)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def nothing_checked_yet():
    """Forget what the self-check has passed and ruled out, before the test and after it."""
    from ascend_attn import selfcheck
    from ascend_attn.tiling import choice

    selfcheck._attempt.cache_clear()
    yield
    selfcheck._attempt.cache_clear()
    choice._ruled_out.clear()


@pytest.fixture
def automatic(monkeypatch):
    """The automatic schedule, where the pipelined one would be the default."""
    monkeypatch.setenv("ASCEND_ATTN_SCHEDULE", "automatic")


@pytest.fixture(params=["", "automatic"], ids=["default schedule", "automatic schedule"])
def each_schedule(request, monkeypatch):
    monkeypatch.setenv("ASCEND_ATTN_SCHEDULE", request.param)
