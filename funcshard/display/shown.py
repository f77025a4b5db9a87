"""The hooks by which `print` and IPython show a state, its metrics or a plan."""

from typing import Any


class Shown:
    __slots__ = ()

    def __str__(self) -> str:
        return self._report().text()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        """Inside a list or a tuple, IPython keeps to the one line of `repr`."""
        return {"text/plain": str(self)}

    def _repr_html_(self) -> str:
        return self._report().html()

    def _report(self) -> Any:
        from funcshard.notebook.displays import report  # The one import from the layer above.

        return report(self)
