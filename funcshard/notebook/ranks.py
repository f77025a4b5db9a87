"""What `fs.start_ranks` returns, and the `%%px` magic."""

from typing import Any

from IPython import get_ipython
from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from funcshard.checkpoint.background import finish_alone
from funcshard.launcher.launch import Ranks
from funcshard.notebook import engine
from funcshard.notebook.job import Job
from funcshard.notebook.tracebacks import CellError
from funcshard.runtime.tracebacks import filtered

_ON_THE_RANKS = (
    "That State is on the ranks. Run `%px state = state.latest()`, "
    'or pull from the newest, as in ranks.pull("state.latest().trainable").'
)


class LiveRanks:
    """Ranks that keep their variables between cells. Get them from `fs.start_ranks`."""

    def __init__(self, nprocs: int) -> None:
        self._ranks = Ranks(nprocs, engine.__name__, capture=True)
        try:
            start_up = Job(self._ranks)
            while self._ranks.busy:
                start_up.wait(0.1)
        except BaseException:
            self._ranks.close()
            raise
        get_ipython().register_magic_function(self._px, "line_cell", "px")

    @filtered
    def pull(self, expression: str, /) -> Any:
        """Evaluate `expression` on all ranks, and return rank 0's value.

        Its tensors arrive unsharded and on the CPU, as in `ranks.pull("state.ema")`.
        """
        if not isinstance(expression, str):
            raise TypeError(
                "pull takes an expression as a string, as in ranks.pull('state.ema'), "
                f"not a {type(expression).__name__}."
            )
        try:
            return Job(self._ranks).run(engine.evaluate, expression)
        except CellError as error:
            if "state.latest()" not in str(error):
                raise
            raise CellError(f"{error}\n\n{_ON_THE_RANKS}") from None

    @filtered
    def push(self, /, **variables: Any) -> None:
        """Give every rank a copy of each value, under its name."""
        Job(self._ranks).run(engine.assign, variables)

    @filtered
    def close(self) -> None:
        """End the ranks, which frees their memory. Idle ranks first finish a background save."""
        try:
            if self._alive() and Job(self._ranks).wait(0.5):
                Job(self._ranks).run(finish_alone)
        finally:
            self._ranks.close()

    def __repr__(self) -> str:
        status = "running" if self._alive() else "ended"
        return f"LiveRanks(nprocs={len(self._ranks.workers)}, {status})"

    def _alive(self) -> bool:
        return not self._ranks.closed and self._ranks.death() is None

    @no_var_expand
    @filtered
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
        source = shell.transform_cell(code) if options else ""
        if options and shell.should_run_async(code, transformed_cell=source):
            raise UsageError(
                "%%px --local cannot await, since the kernel's event loop waits for the cell. "
                "Put that code in a %%px cell and in a plain one."
            )
        number = shell.displayhook.prompt_count
        Job(self._ranks).run(engine.run_cell, code, number)
        if options:
            shell.ex(shell.compile(source, shell.compile.cache(source, number), "exec"))
