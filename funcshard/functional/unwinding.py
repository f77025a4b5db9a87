"""Cleaning up after an error inside `torch.utils.checkpoint`."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def ending_checkpoints() -> Iterator[None]:
    """End the checkpoints that an error from the block has passed through.

    In torch 2.11 their saved-tensor hooks stay on for as long as the traceback lives, and spoil
    every later step. A notebook keeps the traceback. Clearing torch's frames releases the hooks.
    """
    try:
        yield
    except BaseException as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                with suppress(RuntimeError):  # A frame that is still running.
                    frame.clear()
        raise
