"""The virtual NPU's torch-npu. Like the real one, it loads with torch and registers the device."""


def _autoload():
    """The entry point that `import torch` calls. Importing this module does the work."""


from tests.virtual_npu.torch_api import register_device  # noqa: E402

register_device()
