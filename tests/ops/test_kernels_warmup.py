"""`fs.init` compiles what a step will launch, and trains on without Triton if it cannot."""

import logging
import os
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import optree
import pytest
import torch

import funcshard as fs
from funcshard.ops import backend
from tests.support.models import mlp, mse, regression
from tests.support.plain import Plain, adamw_pair

pytest.importorskip("triton")
pytestmark = [pytest.mark.timeout(120), pytest.mark.cpu("stand-ins for Triton")]


def as_on_a_gpu():
    """CPU tensors go to Triton, outside its interpreter. Any fallback ends with the block."""
    return mock.patch.multiple(backend, INTERPRETING=True, _twins_only=False)


@contextmanager
def update_kernel(launch):
    from funcshard.ops import kernels
    from tests.support.kernel_checks import REDUCE

    def reduce(out, *args, **kwargs):
        return REDUCE.twin(out, *args, **kwargs)

    stand_ins = {"update_kernel": defaultdict(lambda: launch), "launch_reduce": reduce}
    with as_on_a_gpu(), mock.patch.multiple(kernels, **stand_ins):
        yield


def specialisation(*args, **constants):
    """What Triton compiles a kernel anew for, besides alignment."""
    return repr((optree.tree_map(lambda tensor: tensor.dtype, args), constants))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16", "ema": fs.EMA(0.9), "transport": "collective"},
        {"precision": "bf16", "shard": "params"},
        {"optimizer": fs.optim.partition({"0.*": fs.optim.sgd(), "*": fs.optim.adamw()})},
    ],
    ids=["default", "ema", "params", "two rules"],
)
def test_no_step_launches_an_update_that_init_has_not_compiled(options):
    launched = set()
    with update_kernel(lambda *args, **constants: launched.add(specialisation(*args, **constants))):
        state = fs.init(mlp(), **options)
        compiled = launched.copy()
        launched.clear()
        for microbatches in (1, 2):
            state, _ = fs.train_step(mse, microbatches=microbatches)(state, regression())
    assert launched and launched <= compiled


def warnings_of_a_run_that_equals_plain_pytorch():
    rule, optimizer = adamw_pair()
    plain, batch = Plain(mlp(), optimizer), regression()
    with mock.patch.object(logging.getLogger("funcshard"), "warning") as warning:
        fs.init(mlp(), rule)
        state, _ = fs.train_step(mse)(fs.init(mlp(), rule), fs.shard_batch(batch))
    plain.step(mse(plain.model, batch))
    plain.check(state)
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


def test_the_twins_take_over_from_a_triton_that_cannot_run():
    before = os.environ.get("TRITON_CACHE_DIR")
    with as_on_a_gpu():
        (message,) = warnings_of_a_run_that_equals_plain_pytorch()
    assert "Triton cannot compile on rank 0" in message
    assert os.environ.get("TRITON_CACHE_DIR") == before


@pytest.mark.ranks(2)
def test_all_ranks_take_the_twins_if_one_has_no_compiler():
    error = RuntimeError("Failed to find C compiler.") if fs.rank() == 1 else None
    with update_kernel(mock.Mock(side_effect=error)):
        messages = warnings_of_a_run_that_equals_plain_pytorch()
    assert ["rank 1" in m and "Failed to find" in m for m in messages] == [True] * (fs.rank() == 0)


def test_a_broken_cache_is_replaced_and_the_kernels_stay(tmp_path, monkeypatch, caplog):
    from triton.runtime.cache import get_cache_manager

    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file"))
    with update_kernel(lambda *_, **__: get_cache_manager("ab").put(b"", "kernel")):
        fs.init(mlp())
        assert backend.uses_triton(torch.empty(0))
    (message,) = caplog.messages
    assert "NotADirectoryError" in message and "Set TRITON_CACHE_DIR" in message


def test_a_full_gpu_is_not_blamed_on_triton():
    with update_kernel(mock.Mock(side_effect=torch.OutOfMemoryError)):
        with pytest.raises(torch.OutOfMemoryError):
            fs.init(mlp())
        assert backend.uses_triton(torch.empty(0))
