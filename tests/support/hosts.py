"""Ranks of this machine that take themselves for those of several hosts."""

from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist

import funcshard as fs
from funcshard.distributed.job import channel
from funcshard.distributed.world import connect


@contextmanager
def on_hosts(*hosts):
    """`hosts` has each rank's. Make the state inside."""
    world = connect()
    with (
        mock.patch.object(channel.descriptors, "host_identity", lambda: str(hosts[fs.rank()])),
        mock.patch.object(channel.environment, "node", lambda: str(hosts[fs.rank()])),
    ):
        apart = channel.Channel(dist.new_group(backend="gloo"), 60)
    apart.groups |= world.channel.groups
    with mock.patch.object(world, "channel", apart):
        yield
    world.channel.groups |= apart.groups
