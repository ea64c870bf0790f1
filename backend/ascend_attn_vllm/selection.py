"""What the user's environment asks for. Standard library only."""

import os
from importlib import metadata

VARIABLE = "ASCEND_ATTN_BACKEND"
PREFILL = "ASCEND_ATTN_PREFILL"
SERIES = "0.35"  # of vLLM and of vllm-ascend
BACK_TO_STOCK = f"unset {VARIABLE} to use stock attention"

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def requested() -> str:
    return os.environ.get(VARIABLE, "").strip()


def selected() -> bool:
    """Whether the variable selects this backend. An unknown value is an error."""
    value = requested()
    if value.lower() not in ("", "triton"):
        raise ValueError(
            f"{VARIABLE}={value!r} is not a backend. Set it to 'triton' for ascend-attn, "
            "or leave it unset or empty for stock attention."
        )
    return bool(value)


def stock_prefill() -> bool:
    """Whether prompts outside a graph are to go to CANN's operator."""
    value = os.environ.get(PREFILL, "").strip()
    if value.lower() not in ("", "triton", "stock"):
        raise ValueError(f"{PREFILL}={value!r}: set it to 'stock' or 'triton', or leave it unset")
    return value.lower() == "stock"


def require_series(distribution: str) -> None:
    """Refuse a release whose internals this backend was not written against."""
    version = metadata.version(distribution)
    if not version.startswith(f"{SERIES}."):
        raise RuntimeError(
            f"ascend-attn needs {distribution} {SERIES}.x, but {version} is installed. "
            f"Install {distribution} {SERIES}, or {BACK_TO_STOCK}."
        )


def forward_to_ray() -> None:
    """Have vLLM copy our variables to the engines and workers that it starts through Ray."""
    prefixes = [prefix for prefix in os.environ.get(_RAY_PREFIXES, "").split(",") if prefix]
    os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*prefixes, "ASCEND_ATTN_"]))


def plugins_other_than(package: str) -> list[str]:
    """The names of the plugins that vLLM loads by default, without those of `package`."""
    entries = metadata.entry_points()
    # Endpoint plugins load only when named, so naming them would switch them on.
    groups = {g for g in entries.groups if g.startswith("vllm.")} - {"vllm.endpoint_plugins"}
    return sorted(
        {
            entry.name
            for group in groups
            for entry in entries.select(group=group)
            if entry.module.partition(".")[0] != package
        }
    )
