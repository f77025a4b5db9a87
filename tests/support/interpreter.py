"""Rank processes whose kernels run in Triton's interpreter, which is chosen at import."""

import os
from contextlib import closing, contextmanager
from unittest import mock

from funcshard.launcher.launch import Ranks

INTERPRET = {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}


@contextmanager
def interpreted(count):
    with mock.patch.dict(os.environ, INTERPRET):
        ranks = Ranks(count)
    with closing(ranks):
        yield ranks.run
