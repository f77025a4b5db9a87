"""The order of waits between a step's stream and a model's own, with stand-ins for the streams."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from funcshard.runtime.device import on_this_stream

pytestmark = pytest.mark.cpu("a stand-in for streams")


def test_a_call_from_a_side_stream_runs_at_main_between_two_waits():
    events = mock.Mock()
    main, side = events.main, events.side
    current = [main]

    @contextmanager
    def switched(stream):
        current.append(stream)
        yield
        current.pop()

    def work(tensor):
        current[-1].work()
        return tensor + 1

    with (
        mock.patch.multiple(torch.cuda, current_stream=lambda _: current[-1], stream=switched),
        mock.patch.object(torch.Tensor, "record_stream", lambda t, stream: stream.keep(t.item())),
    ):
        call = on_this_stream(torch.device("cuda"), work)
        call(torch.tensor(1))
        with switched(side):
            assert call(torch.tensor(1)) == 2

    assert events.mock_calls == [
        mock.call.main.work(),
        mock.call.main.wait_stream(side),
        mock.call.main.keep(1),
        mock.call.main.work(),
        mock.call.side.wait_stream(main),
        mock.call.side.keep(2),
    ]
