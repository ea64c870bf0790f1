"""Checks a call once, and from then on only repeats its launches."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from ascend_attn.launch import Launch, intercept, submit


class Repeat(Launch):
    """All repeats of a launch share a list, which gets the launcher of its compiled kernel."""

    launcher: list[Callable[..., None]]

    def run(self) -> None:
        if self.launcher:
            self.launcher[0](*self.args)
        elif (compiled := super().run()) is not None:
            self.launcher.append(compiled[(*self.grid, 1, 1)])


class _Template(NamedTuple):
    launch: Launch  # without its rows, which must not be kept alive
    places: list[tuple[int, str]]  # of the new values
    launcher: list[Callable[..., None]]


class _Known(NamedTuple):
    fixed: object
    forms: list[tuple[Any, ...]]
    templates: list[_Template]


class Repeats:
    """For a caller, such as a model's layer, whose calls differ only in their rows.

    Our kernels specialise on neither the address nor the count of rows, so such calls all select
    the same compiled variants. No check of the operation runs on a repeat.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}

    def run(
        self, name: Hashable, call: Callable[[], object], fixed: object, tokens: int, **rows: Tensor
    ) -> None:
        """Do what `call` does, which must be launches alone.

        `tokens` and `rows` are its arguments that change, by the kernels' names for them. It runs
        anew when the rows change in anything but address and count, or `fixed` is another object.
        """
        forms = [(each.dtype, each.stride(), each.shape[1:]) for each in rows.values()]
        values = dict(rows, tokens=tokens)
        known = self._known.get(name)
        if known is None or known.fixed is not fixed or known.forms != forms or not tokens:
            launches: list[Launch] = []
            with intercept(launches.append):
                call()
            known = _Known(fixed, forms, [_template(launch, values) for launch in launches])
            if launches:
                self._known[name] = known
        for (kernel, grid, template, options), places, launcher in known.templates:
            args = list(template)
            for index, key in places:
                args[index] = values[key]
            repeat = Repeat(kernel, grid, tuple(args), options)
            repeat.launcher = launcher
            submit(repeat)


def _template(launch: Launch, values: dict[str, Any]) -> _Template:
    names = launch.kernel.arg_names
    args = (None if name in values else arg for name, arg in zip(names, launch.args, strict=True))
    places = [(index, name) for index, name in enumerate(names) if name in values]
    return _Template(launch._replace(args=tuple(args)), places, [])
