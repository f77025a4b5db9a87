"""Rank processes that tests share, because starting one costs seconds."""

from funcshard.launcher.launch import Ranks

_pools = {}


def run_on(count, function, *args):
    """Every rank's result. One rank means this process."""
    if count == 1:
        return [function(*args)]
    if count not in _pools:
        _pools[count] = Ranks(count)
    try:
        return _pools[count].run(function, *args)
    except BaseException:  # pytest's timeout too. The ranks may be out of step now.
        _pools.pop(count).close()
        raise


def close_all():
    while _pools:
        _pools.popitem()[1].close()
