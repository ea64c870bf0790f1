"""Drops two alarms that mean nothing when serving on a CPU. Standard library only."""

import logging
import warnings


def about_what_a_cpu_lacks() -> None:
    logging.getLogger("vllm.utils.import_utils").addFilter(_is_news)
    warnings.filterwarnings("ignore", ".*Couldn't find executable bisheng")  # CANN's compiler


def _is_news(record: logging.LogRecord) -> bool:
    """vLLM reports an optional package that is absent as one that failed to import."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, ModuleNotFoundError) and error.name == "torchcodec")
