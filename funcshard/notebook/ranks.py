"""What `fs.start_ranks` returns, and the `%%px` magic."""

from collections.abc import Callable
from functools import partial
from typing import Any

from IPython import get_ipython
from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from funcshard.notebook import engine
from funcshard.notebook.cluster import Cluster
from funcshard.notebook.job import RESTART, WAIT, Job
from funcshard.notebook.tracebacks import CellError


class LiveRanks:
    """Ranks that keep their variables between cells. Get them from `fs.start_ranks`."""

    def __init__(self, nprocs: int) -> None:
        self._cluster = Cluster(nprocs)
        self._job: Job | None = None
        get_ipython().register_magic_function(self._px, "line_cell", "px")

    def pull(self, expression: str, /) -> Any:
        """Evaluate `expression` on all ranks, and return rank 0's value.

        Its tensors arrive whole and on the CPU, as in `ranks.pull("state.ema")`.
        """
        if not isinstance(expression, str):
            raise TypeError(
                "pull takes an expression as a string, as in ranks.pull('state.ema'), "
                f"not a {type(expression).__name__}."
            )
        return self._run(partial(engine.evaluate, expression))

    def push(self, /, **variables: Any) -> None:
        """Give every rank a copy of each value, under its name."""
        self._run(partial(engine.assign, variables))

    def close(self) -> None:
        """End the ranks, which frees their memory. Idle ranks first finish a background save."""
        try:
            if self._alive() and not (self._job and self._job.busy()):
                self._run(engine.finish)
        finally:
            self._cluster.close()

    def __repr__(self) -> str:
        return f"LiveRanks(nprocs={self._cluster.size}, {'running' if self._alive() else 'ended'})"

    def _alive(self) -> bool:
        return not self._cluster.closed and self._cluster.death() is None

    @no_var_expand
    def _px(self, line: str, cell: str | None = None) -> None:
        """Run a line or a cell on all ranks. `%%px --local` then runs it in the kernel too."""
        options = [] if cell is None else line.partition("#")[0].split()
        if options not in ([], ["--local"]):
            raise UsageError(
                f"%%px takes only --local, not {line!r}. Put the code on the lines below it. "
                "It always runs on all ranks: for one, write `if fs.rank() == 0:`."
            )
        shell = get_ipython()
        code = line if cell is None else cell
        if cell is not None and not cell.startswith(("%%", " ", "\t")):
            code = f"# %%px\n{cell}"  # Tracebacks then count lines as the editor does.
        self._run(partial(engine.run_cell, code, len(shell.history_manager.input_hist_raw) - 1))
        if options:
            source = shell.transform_cell(code)
            shell.ex(shell.compile(source, shell.compile.cache(source), "exec"))

    def _run(self, function: Callable[[], Any]) -> Any:
        if self._cluster.closed:
            raise CellError(RESTART)
        if death := self._cluster.death():
            self.close()
            raise CellError(f"{death}\n{RESTART}")
        if self._job is not None and self._job.busy():
            raise CellError(f"The ranks are still running an earlier cell. {WAIT}")
        self._job = Job(self._cluster, function)
        return self._job.run()
