"""The hooks by which `print` and IPython show a state, its metrics or a plan."""

from typing import Any


class Shown:
    __slots__ = ()

    def __str__(self) -> str:
        return self._report().text()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Inside a list or a tuple, such as what a step returns, a table would be in the way.
        printer.text(str(self) if len(printer.stack) == 1 else repr(self))

    def _repr_html_(self) -> str:
        return self._report().html()

    def _report(self) -> Any:
        from funcshard.notebook.displays import report  # The one import from the layer above.

        return report(self)
