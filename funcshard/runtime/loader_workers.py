"""A `DataLoader`'s workers, which die of the SIGTERM that asks their rank to save.

torch's handler of SIGCHLD then raises wherever the rank is, be that before, in or after its own
handler of SIGTERM. Without that error, the loader still raises once it is asked for a batch that a
dead worker owes it.
"""

import _signal  # type: ignore[import-not-found]
import signal
from collections.abc import Callable
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_TORCHS = "torch.utils.data._utils.signal_handling"


def sparing(handler: Handler) -> Handler:
    """`handler`, or if it is torch's, one that leaves SIGTERM to the process's own handler."""
    if getattr(handler, "__module__", None) != _TORCHS:
        return handler

    def check_workers(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except RuntimeError as error:
            terminated = f"killed by signal: {signal.strsignal(signal.SIGTERM)}" in str(error)
            if not (terminated and callable(_signal.getsignal(signal.SIGTERM))):
                raise

    return check_workers
