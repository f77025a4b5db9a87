"""`fs.start_ranks`. It loads the notebook code when it is called, so a script never does."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from funcshard.distributed.world import world_size
from funcshard.runtime.messages import check_count
from funcshard.runtime.tracebacks import filtered

if TYPE_CHECKING:
    from funcshard.notebook.ranks import LiveRanks

_current: "LiveRanks | None" = None


@filtered
def start_ranks(nprocs: int) -> "LiveRanks":
    """Start `nprocs` local ranks, on which cells that begin with `%%px` run as under torchrun.

    Calling it again returns the ranks that are running, with their variables. They are replaced
    only if `nprocs` differs, one has died, or they were closed. They end with the kernel.
    """
    global _current
    check_count("nprocs", nprocs)
    if find_spec("IPython") is None:
        raise ModuleNotFoundError("Live ranks need IPython, which the `notebook` extra installs.")
    if world_size() > 1:
        raise RuntimeError("This is one of the ranks. Call fs.start_ranks in a cell without %%px.")
    from IPython import get_ipython

    from funcshard.notebook.ranks import LiveRanks

    if get_ipython() is None:
        raise RuntimeError("Live ranks need a notebook or IPython. In a script, use fs.launch.")
    if _current is not None and _current._alive():
        if len(_current._ranks.workers) == nprocs:
            return _current
        print(f"Ending the earlier ranks, to start {nprocs}.", file=sys.stderr)
    if _current is not None:
        _current.close()
    _current = LiveRanks(int(nprocs))
    return _current
