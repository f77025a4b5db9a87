"""The list of CUDA cases, grouped by the processes that they run on."""

import os
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch

from tests.gpu import checks, graphs
from tests.gpu.checkpoints import checkpoint
from tests.gpu.optimizers import torch_optimizer
from tests.support.interpreter import INTERPRET
from tests.support.kernel_checks import DTYPES
from tests.support.plain import LEVELS

ENGINES = ["func", "autograd"]
_OFFLOAD = {"offload": True}
PRECISIONS = [torch.float32, torch.bfloat16, torch.float16]


class Case(NamedTuple):
    check: Callable
    args: tuple
    skip: str | None = None

    def __str__(self):
        items = [i for a in self.args for i in (a.items() if isinstance(a, dict) else [(a, a)])]
        words = [key if value is True else value for key, value in items]
        return " ".join([self.check.__name__, *(str(w).removeprefix("torch.") for w in words)])


class Group(NamedTuple):
    name: str
    ranks: int
    environment: dict
    cases: list
    skip: str | None = None
    prepare: Callable | None = None
    """What each new rank runs first."""


def groups(device):
    if device == "cpu":
        no_cuda = "it needs CUDA"
        return [
            Group("one process", 1, INTERPRET, _one_process(no_cuda)),
            Group("one GPU", 2, INTERPRET, _several_ranks("gloo", no_cuda=no_cuda)),
            Group("two hosts", 4, INTERPRET, _two_hosts()),
            Group("all GPUs", 3, INTERPRET, _several_ranks("gloo", no_cuda=no_cuda)),
        ]
    gpus = range(torch.cuda.device_count())
    linked = all(torch.cuda.can_device_access_peer(a, b) for a in gpus for b in gpus if a != b)
    one_gpu = {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    }
    nccl = _several_ranks("nccl", None if linked else "the GPUs have no peer access")
    apart = _several_ranks("nccl", "NCCL takes these ranks for those of different hosts")
    return [
        Group("one process", 1, {}, _one_process()),
        Group("one GPU", 2, one_gpu, _several_ranks("gloo")),
        Group("NCCL on one GPU", 2, one_gpu, apart, prepare=checks.join_as_hosts),
        Group("two hosts", 4, one_gpu, _two_hosts(), prepare=checks.join_as_hosts),
        Group("all GPUs", len(gpus), {}, nccl, None if len(gpus) > 1 else "there is one GPU"),
    ]


def _engines(shard):
    """Only `"auto"` and `"autograd"` are sure to be allowed at every level."""
    return ENGINES if shard in ("optimizer", "grads") else ["auto"]


def _one_process(no_cuda=None):
    cases = [Case(c, (d,)) for c in (checks.reduce_kernel, checks.update_kernel) for d in DTYPES]
    cases += [Case(checks.casts, (dtype,)) for dtype in PRECISIONS[1:]]
    cases += [Case(checks.random_draws, (engine,)) for engine in ENGINES]
    cases += [
        Case(checkpoint, (options,)) for options in ({"precision": "bf16"}, {"offload": True})
    ]
    for shard in LEVELS:
        options = {"shard": shard}
        for engine, rule in product(_engines(shard), ["adamw", "sgd"]):
            cases.append(Case(checks.routes, (engine, rule, options)))
            cases.append(Case(checks.host_syncs, (torch.bfloat16, engine, rule, options), no_cuda))
        for dtype, engine in product(PRECISIONS, _engines(shard)):
            cases.append(Case(checks.weighted, (dtype, engine, options)))
        cases += _large_models(options, no_cuda=no_cuda)
    # Older CPUs have no LSTM for bf16, so that one is not rehearsed.
    cases += [Case(checks.recurrent, ("fp32", {})), Case(checks.recurrent, ("bf16", {}), no_cuda)]
    cases += [Case(checks.compiled, (engine, {"shard": "grads"}), no_cuda) for engine in ENGINES]
    cases += [Case(graphs.compiled_blocks, (engine,), no_cuda) for engine in ENGINES]
    cases += [Case(graphs.padding_mask, ()), Case(graphs.shared_pool, (), no_cuda)]
    cases += [Case(checks.uploads, (), no_cuda), Case(graphs.freed, (), no_cuda)]
    cases += [Case(graphs.replay, ("adamw", "func", options)) for options in ({}, _OFFLOAD)]
    return cases + _captured({}, None, no_cuda) + _torch_optimizers({}, None, True)


def _several_ranks(backend, no_peer=None, no_cuda=None):
    cases = [Case(checks.backend, (backend,)), Case(checkpoint, ({"offload": True},))]
    if backend == "nccl":
        cases += [Case(checks.sent_gradients, ()), *(Case(checks.replicas, (s,)) for s in LEVELS)]
    for transport, shard in product(["collective", "peer"], LEVELS):
        options = {"shard": shard, "transport": transport}
        skip = no_peer if transport == "peer" else None
        cases += [Case(checks.routes, (e, "adamw", options), skip) for e in _engines(shard)]
        cases.append(Case(checks.routes, ("auto", "sgd", options), skip))
        cases += [Case(checks.weighted, (dtype, "auto", options), skip) for dtype in PRECISIONS]
        cases.append(Case(checks.late_stream, (options,), skip))
        if shard != "optimizer":
            cases.append(Case(checkpoint, (options,), skip))
            cases += _torch_optimizers(options, skip, backend == "nccl")
            cases.append(Case(checks.side_stream, (options,), skip or no_cuda))
            cases.append(Case(checks.recurrent, ("fp32", options), skip))
        cases += _large_models(options, skip, no_cuda)
        if shard != "optimizer" and (backend == "nccl" or no_cuda):
            cases += _captured(options, skip, no_cuda)
        if backend == "nccl":  # gloo takes CUDA tensors through the host.
            cases.append(Case(checks.host_syncs, (torch.bfloat16, "auto", "adamw", options), skip))
    return [*cases, Case(checks.compiled, ("auto", {"shard": "params"}), no_cuda)]


def _captured(options, skip, no_cuda):
    recomputed = options | {"remat": True, "precision": "fp16"}
    return [
        Case(graphs.replay, ("adamw", "autograd", recomputed), skip),
        Case(graphs.replay, ("sgd", "auto", options), skip),
        Case(graphs.changed_states, (options,), skip),
        Case(graphs.after_a_failure, (options,), skip),
        Case(graphs.replay_syncs, (options,), skip or no_cuda),
    ]


def _torch_optimizers(options, skip, can_capture):
    runs = [(name, False) for name in ("Adam", "SGD", "RMSprop", "NAdam", "Adafactor")]
    runs += [(name, True) for name in ("Adam", "SGD", "RMSprop") if can_capture]
    return [Case(torch_optimizer, (*run, options), skip) for run in runs]


def _two_hosts():
    return [Case(checks.two_levels, (d, {"shard": s})) for d, s in product(PRECISIONS, LEVELS)]


def _large_models(options, skip=None, no_cuda=None):
    cases = [Case(checks.routes, ("autograd", "adamw", options | _OFFLOAD), skip)]
    if options.get("transport") != "peer":  # torch does not count symmetric memory as allocated.
        cases.append(Case(checks.offload, (options,), no_cuda))
    if options["shard"] == "params":
        extras = {"keep_gathered": True, "remat": "blocks.*"}
        cases.append(Case(checks.routes, ("auto", "sgd", options | extras | _OFFLOAD), skip))
        cases += [Case(c, (options,), skip) for c in (checks.from_disk, checks.recomputed_dropout)]
    return cases
