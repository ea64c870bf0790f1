"""The machine and its packages, for a file that may be shared: no host name, user or path."""

import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from ascend_attn.runtime import device_type

PACKAGES = ("ascend-attn", "torch", "torch-npu", "triton", "triton-ascend", "vllm", "vllm-ascend")


def device_name() -> str:
    if device_type() == "cpu":
        return "CPU"
    return torch.get_device_module(device_type()).get_device_name()


def describe_machine() -> dict[str, Any]:
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    return {
        "device": device_name(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": os.cpu_count(),
        "python": platform.python_version(),
        "packages": {name: installed[name] for name in PACKAGES if name in installed},
    }


def model_label(model: str) -> str:
    """A preset or a hub name as it is, and a folder by its own name alone."""
    path = Path(model.strip()).expanduser().resolve()
    return path.name if path.is_dir() else path.parent.name if path.exists() else model.strip()


def unrooted(text: str) -> str:
    """With the folders of its absolute paths left out."""
    text = text.replace(str(Path.home()).rstrip("/") + "/", "/home/")
    return re.sub(r"(?<![\w.])(/[^\s/'\"]+)+/", ".../", text)


def anonymous(message: str) -> str:
    """An error's text without its folders and addresses, or the names of this host and user."""
    message = re.sub(r"\w+://\S+|\b\d{1,3}(\.\d{1,3}){3}\b", "<address>", message)
    message = unrooted(message)
    for name in filter(None, (platform.node(), os.environ.get("USER"))):
        message = re.sub(rf"\b{re.escape(name)}\b", "<name>", message)
    return message
