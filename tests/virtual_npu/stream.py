"""The device's one stream. A task runs at once, or is recorded if a graph is being captured."""

import torch

_capturing_graph = None
_deferred_errors = []


class NPUGraph:
    """As on a chip, capture runs nothing, and a replay runs no host code but the recorded tasks."""

    def __init__(self):
        self.recorded_tasks, self.pool = [], []

    def capture_begin(self, *_, **__):
        global _capturing_graph
        _capturing_graph = self

    def capture_end(self):
        global _capturing_graph
        _capturing_graph = None
        raise_deferred_error()

    @torch.inference_mode()
    def replay(self):
        for task in self.recorded_tasks:
            task()

    def reset(self):
        self.recorded_tasks, self.pool = [], []


def is_capturing():
    return _capturing_graph is not None


def retain_in_graph_pool(storage):
    """A graph keeps the memory that is allocated during its capture, and no other."""
    if is_capturing():
        _capturing_graph.pool.append(storage)


def submit_task(task):
    if is_capturing():
        _capturing_graph.recorded_tasks.append(task)
    else:
        task()


def defer_error(error):
    """As on a chip, a kernel's fault is raised by the next operator or synchronisation."""
    _deferred_errors.append(error)


def raise_deferred_error():
    if _deferred_errors:
        error = _deferred_errors[0]
        _deferred_errors.clear()
        raise error


def synchronize(*_):
    if is_capturing():
        raise RuntimeError("the host waits for the NPU during graph capture")
    raise_deferred_error()
