"""`fs.plan`: what a state and its step would cost, found with no device and no weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

from funcshard.data.batch import Microbatches, Splitter, tensors_of
from funcshard.display.report import Displayed, Report
from funcshard.display.tables import format_count, format_ranks, memory_table
from funcshard.distributed.shard_group import ShardGroup
from funcshard.distributed.transport import gpu_bucket_size
from funcshard.formats.progress import Progress
from funcshard.memory import budget as budgets
from funcshard.memory.choice import Choice
from funcshard.memory.choose import Cut, Decision, Problem, cuts
from funcshard.memory.load import size_of
from funcshard.memory.speeds import Speeds, work_of_a_byte
from funcshard.memory.usage import Usage
from funcshard.module.blocks import ModuleSelector
from funcshard.module.functionalize import trainable_names
from funcshard.module.precision import Precision, as_precision
from funcshard.module.remat import recomputable_blocks, refused_block
from funcshard.module.select import Selector
from funcshard.module.slots import Slots
from funcshard.optim import adamw
from funcshard.optim.ema import Averages
from funcshard.runtime.messages import check_count
from funcshard.runtime.tracebacks import filtered
from funcshard.state.config import SHARD_LEVELS, Config, ModelSpec
from funcshard.state.cost import Cost, cost_of
from funcshard.state.storage import Storage
from funcshard.state.torch_state import AnyOptimizer, as_rules, held_by
from funcshard.step.inputs import LossFn
from funcshard.step.train import recipe_of

_GPU = torch.device("cuda")


@dataclass(frozen=True, kw_only=True)
class Plan(Displayed):
    world_size: int
    replicas: int
    trainable: int
    """The number of trainable elements."""
    frozen: int
    """The number of frozen elements."""
    levels: dict[str, Cost]
    """By the value of `shard=`, and with no budget."""
    chosen: Choice | None = None
    """What `memory=` would choose. If nothing fits, it is the most frugal there is."""
    fits: bool | None = None
    """Whether that is within `memory`."""
    _remark: str = ""

    def _report(self) -> Report:
        facts = [format_ranks(self.world_size)]
        facts += [f"{self.replicas} replicas"] * (self.replicas > 1)
        facts += [f"{format_count(getattr(self, role))} {role}" for role in ("trainable", "frozen")]
        notes = ["Per rank. Activations and gathered weights come on top."]
        if "activations" in self.levels["grads"].parts:
            notes = ["Per rank, at the step's peak. Gathered weights count as activations."]
        notes += ["Traffic is what a rank sends in a step."] * (self.world_size > 1)
        tables = [memory_table("shard", self.levels, traffic=True)]
        if self.chosen:
            tables += self.chosen.tables()
            notes.append(self._remark or f"It fits: {', '.join(self.chosen.facts())}.")
        return Report("Plan", facts, tables, notes)


@filtered
def plan(
    model: nn.Module,
    optimizer: AnyOptimizer = adamw(),  # noqa: B008 (a rule is immutable)
    *,
    world_size: int = 1,
    step: Callable[..., Any] | None = None,
    batch: Any = None,
    args: Sequence[Any] = (),
    memory: int | str | None = None,
    trainable: Selector | None = None,
    ema: Averages | None = None,
    shard: str | None = None,
    precision: str | Precision = "fp32",
    offload: bool | str | None = None,
    remat: bool | ModuleSelector | None = None,
    units: ModuleSelector | None = None,
    replicas: int = 1,
    microbatches: int | str | None = None,
    keep_gathered: bool = False,
    bucket_size: int | None = None,
) -> Plan:
    """Predict a rank's memory and traffic on a GPU at each shard level, without allocating either.

    `model` may be on the meta device, and no other rank is needed. Options mean what they mean to
    `fs.init` and `fs.train_step`.

    Args:
        step: What `fs.train_step` returned. With it the costs include activations. Its loss
            function runs on a copy of the model, in which all that depends on a weight is zero.
        batch: One rank's batch for `step`, which also gets the further `args`.
        memory: Also says whether the step fits this budget, and how it would run.
        replicas: Plans for a mesh of shape `(replicas, world_size // replicas)`.
        microbatches: By default, that of `step`.
        bucket_size: By default, that of a GPU, which is larger for a large model.

    >>> with torch.device("meta"):
    ...     model = nn.Linear(1 << 16, 1 << 16, bias=False)
    >>> costs = plan(model, world_size=8, precision="bf16", microbatches=4).levels
    >>> {level: round(cost.device / 2**30) for level, cost in costs.items()}
    {'optimizer': 30, 'grads': 16, 'params': 9}
    """
    check_count("world_size", world_size)
    check_count("replicas", replicas)
    if world_size % replicas:
        raise ValueError(f"replicas={replicas} must divide world_size={world_size}.")
    if (step is None) != (batch is None):
        raise ValueError("To count activations, fs.plan needs both `step` and `batch`.")
    slots = Slots(model)
    rules, sources = as_rules(optimizer, slots)
    leaves = slots.leaves()
    names = held_by(sources, trainable_names(slots, leaves, trainable), trainable)
    trained = sum(leaves[name].numel() for name in names)
    config = Config(
        optimizer=rules,
        torch_optimizers=sources,
        ema=ema,
        shard=shard,
        precision=as_precision(precision),
        transport="collective",
        bucket_size=gpu_bucket_size(trained) if bucket_size is None else bucket_size,
        offload=offload,
        keep_gathered=keep_gathered,
        units=units,
        remat=remat,
        budget=None if memory is None else _budget(memory),
        ranks=world_size // replicas,
        has_host=True,
    )

    def storage_of(config: Config) -> Storage:
        group = _PlannedGroup(config.ranks, replicas)
        return Storage(config, ModelSpec(slots, config), group, names, Progress())

    job = _Job(step, batch, args, microbatches)
    storages = {
        level: storage_of(replace(config, shard=level, budget=None)) for level in SHARD_LEVELS
    }
    result = Plan(
        world_size=world_size,
        replicas=replicas,
        trainable=trained,
        frozen=sum(leaf.elements for leaf in storages["grads"].model.leaves.values()) - trained,
        levels=job.costs(storages, replicas),
    )
    if (budget := config.budget) is None:
        return result
    chosen = job.choice(storage_of(replace(config, budget=budget._replace(bytes=1 << 62))), budget)
    fits = chosen.peak <= budget.usable
    remark = "" if fits else budget.too_small(chosen.peak, "as above")
    return replace(result, chosen=chosen, fits=fits, _remark=remark)


def _budget(memory: object) -> budgets.Budget:
    if (size := budgets.parse(memory)) is None:
        raise ValueError("fs.plan has no device to ask. Give it a size, such as memory='24GB'.")
    return budgets.Budget(size, taken=0, name="", on_gpu=True)


class _Job:
    """A step and its batch, if there are any."""

    def __init__(self, step: Any, batch: Any, args: Sequence[Any], count: int | str | None) -> None:
        self._loss_fn: LossFn | None
        self._loss_fn, own = recipe_of(step) if step else (None, 1)
        self._splitter = Splitter(own if count is None else count)
        self._batch = Microbatches(list(batch)) if isinstance(batch, Microbatches) else batch
        self._args, self._is_lean = args, False

    def _measure(self, storage: Storage, blocks: list[str], count: int | None) -> tuple[Usage, Cut]:
        """Of the largest of `count` microbatches, or of as many as the step has."""
        if self._loss_fn is None:
            return Usage(), Cut(self._splitter.count, 1)
        from funcshard.step.dry_run import dry_run  # It imports modules that nothing else needs.

        parts = self._splitter(self._batch, count).parts
        sized = [(size_of(tensors_of(part))["elements"], part) for part, _ in parts]
        if not sized:
            raise ValueError("This batch has no examples. Give fs.plan one of the largest.")
        elements, part = max(sized, key=lambda pair: pair[0])
        single = storage.footprint.is_alone and len(sized) == 1
        arguments = part, self._args, dict[str, Any]()
        flags = {"trains": True, "single": single, "is_lean": self._is_lean}
        usage = dry_run(storage, self._loss_fn, arguments, elements, blocks, **flags)
        return usage, Cut(len(sized), elements)

    def costs(self, storages: dict[str, Storage], replicas: int) -> dict[str, Cost]:
        usage, cut = self._measure(storages["grads"], [], None)

        def cost(storage: Storage) -> Cost:
            alone = cost_of(storage, replicas, cut.microbatches)
            if self._loss_fn is None:
                return alone
            option = storage.footprint.option(storage.placement)
            peak = int(_problem(storage, usage).peaks(cut, [option], None)[0, 0])
            if (
                storage.config.shard == "optimizer"
            ):  # Until the last microbatch, gradients are whole.
                peak += alone.device - cost_of(storages["grads"], replicas, cut.microbatches).device
            more = max(peak - alone.device, 0)
            return replace(
                alone, parts=alone.parts | {"activations": more}, device=alone.device + more
            )

        return {level: cost(storage) for level, storage in storages.items()}

    def choice(self, storage: Storage, budget: budgets.Budget) -> Choice:
        slots, footprint = storage.model.slots, storage.footprint
        blocks = list(recomputable_blocks(slots)) if storage.config.remat is None else []
        ways = [(False, footprint.offloads[0]), *((True, each) for each in footprint.offloads)]
        for self._is_lean, storage.offload in ways:
            try:
                decision = self._decide(storage, blocks, budget.usable)
            except (RuntimeError, ValueError) as error:
                if not blocks or refused_block(error) is None:
                    raise
                decision = self._decide(storage, blocks := [], budget.usable)
            if decision.peak <= budget.usable:
                break
        fixed = storage.model.recomputed_names
        return Choice.of(decision, footprint, blocks, fixed, budget.bytes, others=0)

    def _decide(self, storage: Storage, blocks: list[str], room: float) -> Decision:
        options = storage.footprint.options(storage.offload)
        usage, cut = self._measure(storage, blocks, None)
        if self._loss_fn and self._splitter.is_auto and not isinstance(self._batch, Microbatches):
            [(_, rows)] = self._splitter(self._batch).parts
            ways = list(cuts(rows, cut.elements))
            count = _problem(storage, usage).choose(ways, options, room, None).cut.microbatches
            usage, cut = self._measure(storage, blocks, count) if count > 1 else (usage, cut)
        return _problem(storage, usage).choose([cut], options, room, None)


def _problem(storage: Storage, usage: Usage) -> Problem:
    return Problem(storage.footprint, usage, Speeds(), work_of_a_byte(_GPU), trains=True)


class _PlannedGroup(ShardGroup):
    """The first of `size` ranks that do not exist. No shard is larger than the first."""

    def __init__(self, size: int, replicas: int) -> None:
        self.index, self.size, self.device = 0, size, torch.device("meta")
        world = SimpleNamespace(coordinator=SimpleNamespace(serial=0), size=size * replicas)
        self.world, self.replicas = cast(Any, world), self if replicas > 1 else None
        self.on_host, self.hosts = self, None
