"""`fs.init`: from a module to a state that all ranks agree on."""

import gc
import logging
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from funcshard.context.group import group_of
from funcshard.context.plans import check_not_split, plans_for, with_plans
from funcshard.distributed.coordinator import Coordinator
from funcshard.distributed.shard_group import ShardGroup, check_mesh, is_distributed
from funcshard.distributed.transport import TRANSPORTS, choose_transport, gpu_bucket_size
from funcshard.distributed.world import TIMEOUT, bound_gpu, connect, local_gpu, rank, world_size
from funcshard.formats.progress import Progress
from funcshard.memory import budget
from funcshard.memory.placement import Home
from funcshard.module import bind
from funcshard.module.blocks import ModuleSelector
from funcshard.module.functionalize import trainable_names
from funcshard.module.operators import is_dense
from funcshard.module.precision import Precision, as_precision, first_loss_scale
from funcshard.module.select import Selector
from funcshard.module.slots import Slots, Tree
from funcshard.optim import adamw
from funcshard.optim.elementwise import check_elementwise
from funcshard.optim.ema import Averages
from funcshard.optim.rule import (
    Optimizer,
    Step,
    all_rules,
    assign,
    checked_update,
    unmatched_globs,
)
from funcshard.optim.schedules import value_at
from funcshard.optim.trial import check_class
from funcshard.runtime.messages import check_choice, check_count, digest, listing
from funcshard.runtime.tracebacks import filtered
from funcshard.state import live
from funcshard.state.config import Config, ModelSpec
from funcshard.state.sources import fill
from funcshard.state.state import State
from funcshard.state.storage import Storage
from funcshard.state.torch_state import UNEQUAL, AnyOptimizer, as_rules, held_by, import_state
from funcshard.state.warmup import compile_kernels, warm_collectives
from funcshard.weights.loading import Weights, look_up

logger = logging.getLogger("funcshard")


@filtered
def init(
    model: nn.Module,
    optimizer: AnyOptimizer = adamw(),  # noqa: B008 (a rule is immutable)
    *,
    trainable: Selector | None = None,
    ema: Averages | None = None,
    memory: int | str | None = None,
    shard: str | None = None,
    precision: str | Precision = "fp32",
    seed: int | None = None,
    device: torch.device | str | int | None = None,
    transport: str = "auto",
    weights: Weights | None = None,
    mesh: DeviceMesh | None = None,
    offload: bool | str | None = None,
    remat: bool | ModuleSelector | None = None,
    units: ModuleSelector | None = None,
    keep_gathered: bool = False,
    bucket_size: int | None = None,
    timeout: float = TIMEOUT,
    grow: Selector | None = None,
    fresh: Selector | None = None,
    context_parallel: int = 1,
) -> State:
    """Make a sharded state from `model`, which from then on shows that state's weights.

    Rank 0's weights win, and the module's own copy is freed. A model that has been trained goes on
    from where it is.

    Args:
        optimizer: A rule from `fs.optim`, a partition of rules, or a `torch.optim.Optimizer` over
            the model's parameters. Each step reads that one's groups, so its scheduler works.
            Of a list of those, each updates the parameters that it has.
        trainable: A glob, a list of globs or `predicate(name, tensor)`. By default, the
            parameters that require a gradient, and that a torch optimizer has.
        ema: Keeps a moving average of the trainable leaves, or several by name.
        memory: The most that a rank may hold on its device: bytes, text such as `"22GB"`, or
            `"auto"` for what is free. It decides those of `shard`, `offload` and `remat` that are
            not given, unit by unit. A step that runs out of memory is repeated more frugally.
        shard: `"optimizer"` splits master weights, moments and EMA across ranks. `"grads"`, the
            default, also splits gradients, as backward produces them. `"params"` also splits all
            weights.
        precision: `"fp32"`, `"bf16"`, `"fp16"` or an `fs.Precision`.
        seed: With the step, rank and microbatch, it fixes the random draws of a loss function.
            By default it is torch's seed on rank 0.
        device: By default this rank's GPU, or the CPU if there is none.
        transport: `"peer"` has the kernels address other ranks' memory, and `"collective"` goes
            through `torch.distributed`. `"auto"` is peer on one CPU host, and else collective.
        weights: A safetensors file, Hugging Face folder or checkpoint. Each rank reads its slices.
            Of a list, such as a base and its adapter, the last wins. `model` may be on `meta`.
        mesh: A `DeviceMesh` of shape (shard,) or (replicate, shard).
        offload: `True` keeps master weights, moments, EMA and gradients in host memory, and updates
            them there. `"weights"` also keeps each rank's shard of all weights there.
        remat: Recomputes the model's repeated blocks in backward. Also takes what `units` takes.
        units: At `"params"`, the modules whose weights are gathered as one: a glob over module
            names, a class, a list of those, or `predicate(name, module)`.
        keep_gathered: At `"params"`, keeps weights unsharded from first use to the step's end.
        bucket_size: The most gradient elements that are reduced at a time.
        timeout: How many seconds a rank waits for another before it raises.
        grow: The leaves that may have more rows than `weights` holds, as an embedding and its head
            do after tokens were added. Each new row starts as the mean of the stored ones.
        fresh: The leaves that start anew where `weights` lacks them or has another shape, as a new
            head does. Without it, that is an error.
        context_parallel: Groups of this many ranks get the same batch and random draws, and in a
            step each holds a part of the sequence. It takes transformers' decoders, and diffusers'
            transformers that have a plan for it.
    """
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    world = connect(timeout, _gpu_to_join_with(device))
    # Ranks may reach this far apart, for instance after a download.
    with world.collective_call("init", max(timeout, TIMEOUT)) as coordinator:
        check_choice("transport", transport, ("auto", *TRANSPORTS))
        if seed is None:
            seed = coordinator.exchange(torch.initial_seed())[0]
        check_count("seed", seed, least=0)
        slots = Slots(model)
        if bind.is_bound(slots) or any(each.holds(slots) for each in bind.active):
            raise RuntimeError("fs.init cannot take a model that is bound. Give it a deepcopy.")
        slots, loaded = look_up(slots, optimizer, weights, grow, fresh)
        leaves = slots.leaves()
        rules, sources = as_rules(optimizer, slots)
        names = held_by(sources, trainable_names(slots, leaves, trainable), trainable)
        _check_tensors(leaves | slots.buffers())
        wanted = getattr(mesh, "device_type", None) if device is None else device
        device = _choose_device(wanted, leaves)
        if mesh is not None:
            check_mesh(mesh, world, device)

        # These decide which collectives the ranks call next, so they are compared first.
        place = {"device": device.type, "mesh": mesh and mesh.mesh.tolist(), "transport": transport}
        place |= {"memory": "not given" if memory is None else str(budget.parse(memory) or "auto")}
        _check_ranks_agree(coordinator, place | {"context_parallel": context_parallel})
        check_not_split(with_plans(model))
        plans = plans_for(model, context_parallel, world.size)
        shard_group = ShardGroup(world, device, mesh)
        transport, on_cpu = choose_transport(shard_group, transport), device.type == "cpu"
        if bucket_size is None and on_cpu:
            bucket_size = TRANSPORTS[transport].cpu_bucket_size
        elif bucket_size is None:
            bucket_size = gpu_bucket_size(sum(leaves[name].numel() for name in names))
        config = Config(
            optimizer=rules,
            torch_optimizers=sources,
            ema=ema,
            shard=shard,
            precision=as_precision(precision),
            transport=transport,
            bucket_size=bucket_size,
            offload=offload,
            keep_gathered=keep_gathered,
            units=units,
            remat=remat,
            budget=_agree_on_budget(coordinator, memory, device, leaves | slots.buffers()),
            ranks=shard_group.size,
            has_host=budget.has_host_apart(device),
            timeout=timeout,
            context_parallel=int(context_parallel),
        )
        spec = ModelSpec(slots, config)
        if plans:
            if world.is_rehearsal:
                raise ValueError(
                    "A rehearsal cannot take context_parallel, which needs real ranks."
                )
            spec.plans, spec.context = plans, group_of(shard_group, config.context_parallel)
        _check_ranks_agree(coordinator, {"seed": seed} | _facts(config, spec, names))
        if True in config.offloads or Home.HOST in config.homes:
            _ = shard_group.on_host  # All ranks make it together, and a move may fail on one.
        _warn_of_unscaled_fp16(config, spec, names)
        _warn_of_unmatched_globs(rules, slots)
        progress = Progress(seed=int(seed), loss_scale=first_loss_scale(config.precision))
        for source in sources:
            check_class(source, set(names), torch.device("cpu") if offload else device)
        progress = replace(progress, group_state=sources.first_group_state())
        altered = live.altered_before(slots)
        storage = Storage(config, spec, shard_group, names, progress, altered=altered)
        storage.is_continued = bool(altered) and weights is None
        compile_kernels(storage)
        fill(storage, loaded)
        _try_rules(storage)
        warm_collectives(storage)
        for source in sources:
            import_state(storage, source)
            coordinator.agree(storage.resolve().counts.tolist(), UNEQUAL)
        with coordinator.lockstep():
            world.reads.writes = 0
            live.show(storage)
    return State(storage)


def _agree_on_budget(
    coordinator: Coordinator, memory: object, device: torch.device, own: Tree
) -> budget.Budget | None:
    """The module's `own` tensors do not count as taken, since the state replaces them."""
    if memory is None:
        return None
    on_gpu, taken, size = device.type == "cuda", 0, budget.parse(memory)
    card = torch.cuda.get_device_properties(device) if on_gpu else None
    places = coordinator.exchange(str(card.uuid) if card else socket.gethostname())
    if on_gpu:
        gc.collect()
        held = {t.untyped_storage() for t in own.values() if is_dense(t) and t.device == device}
        taken = max(torch.cuda.memory_allocated(device) - sum(s.nbytes() for s in held), 0)
    name = str(size or f"auto of {card.total_memory if card else 'a CPU'}")
    size = size or budget.automatic(device, sharers=places.count(places[rank()]))
    size = min(size, budget.available(device))
    sizes, takens, names = zip(*coordinator.exchange([size, taken, name]), strict=True)
    return budget.Budget(min(sizes), max(takens), f"{names[0]} on {len(places)}", on_gpu)


def _try_rules(storage: Storage) -> None:
    """Try each rule on a copy of a small leaf, so that a mistake in it shows before training."""
    for group in storage.groups:
        if (rule := group.key.rule) is not None and not rule._eager:
            shape = min((leaf.shape for leaf in group.layout.leaves.values()), key=torch.Size.numel)
            param = group.master.new_ones((1,) if rule.elementwise else shape)
            checked_update(rule, param, param.clone(), rule.init(param.clone()), Step(1e-3, 1))
    for rule, master in {group.key.rule: group.master for group in storage.groups}.items():
        if rule is not None and rule.elementwise and not rule._eager:
            check_elementwise(rule, master)


def _gpu_to_join_with(device: torch.device | str | int | None) -> torch.device | None:
    with suppress(Exception):  # It is raised later, on all ranks.
        if world_size() > 1 and (chosen := _choose_device(device, {})).type == "cuda":
            return chosen
    return None


def _choose_device(device: torch.device | str | int | None, leaves: Tree) -> torch.device:
    if device is None:
        on_gpu = [leaf.device for leaf in leaves.values() if leaf.is_cuda]
        alone_on_gpu = on_gpu and world_size() == 1
        device = on_gpu[0] if alone_on_gpu else "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ValueError(f"device='{device}' is not available. Use 'cpu', or 'cuda' with a GPU.")
    if device.index is None:
        device = local_gpu()
    if (bound := bound_gpu()) not in (None, device) and world_size() > 1:
        raise ValueError(
            f"device='{device}' is not the GPU that this rank's process group is tied to, {bound}. "
            "Choose it before the ranks join: with torch.cuda.set_device, CUDA_VISIBLE_DEVICES, or "
            "the `device_id` of your own init_process_group."
        )
    if world_size() > 1:
        torch.cuda.set_device(device)  # NCCL and `DTensor` go by the current device.
    return device


def _check_tensors(tensors: Tree) -> None:
    if any(map(is_distributed, tensors.values())):
        raise ValueError("The model is sharded already. Give fs.init the plain module.")
    if sparse := [name for name, tensor in tensors.items() if tensor.layout is not torch.strided]:
        raise ValueError(
            f"These parameters are sparse: {listing(sparse)}. Make them dense, or, if they do not "
            "train, register them as buffers."
        )


def _warn_of_unscaled_fp16(config: Config, model: ModelSpec, trainable: list[str]) -> None:
    in_fp16 = [name for name in trainable if model.leaves[name].compute == torch.float16]
    if in_fp16 and first_loss_scale(config.precision) is None and rank() == 0:
        message = "Without a loss scale, small gradients of %s will vanish. Pass precision='fp16'."
        logger.warning(message, listing(in_fp16, 3))


def _warn_of_unmatched_globs(optimizer: Optimizer, slots: Slots) -> None:
    """Not an error, since one partition may serve several models."""
    names = [alias for name in slots.parameter_names for alias in slots.aliases[name]]
    for message in dict.fromkeys(unmatched_globs(optimizer, names)) if rank() == 0 else ():
        logger.warning("In the optimizer's partition: %s", message)


def _facts(config: Config, model: ModelSpec, trainable: list[str]) -> dict[str, Any]:
    """What must be the same on all ranks, by the words that an error would use for it."""
    slots, precision = model.slots, config.precision
    rules = assign(config.optimizer, {name: slots.read(name) for name in trainable}, slots.aliases)
    first_lr = {rule: value_at("lr", rule.lr, 0) for rule in set(rules.values())}
    facts = {key: getattr(config, key) for key in ("shard", "bucket_size", "offload")}
    facts |= {"ema": list(config.averages) or False, "remat": bool(model.recomputed)}
    facts |= {"precision": (precision.compute, precision.buffers, precision.loss_scale)}
    facts |= {"growth_interval": precision.growth_interval}
    facts |= {
        f"settings of rule {i}": r._settings for i, r in enumerate(all_rules(config.optimizer))
    }
    facts |= {f"buffer {name}": (tuple(b.shape), b.dtype) for name, b in slots.buffers().items()}
    for name, spec in model.leaves.items():
        rule = rules.get(name)
        role = f"{rule.name} at lr {first_lr[rule]}" if rule else f"frozen as {spec.frozen}"
        facts[f"parameter {name}"] = f"{tuple(spec.shape)} {spec.compute}, {role}"
    return facts | {f"unit of {name}": unit for name, unit in model.unit_of.items()}


def _check_ranks_agree(coordinator: Coordinator, facts: dict[str, Any]) -> None:
    texts = {subject: str(fact) for subject, fact in facts.items()}
    digests = coordinator.exchange(digest(texts))
    other = next((number for number, each in enumerate(digests) if each != digests[0]), None)
    if other is None:
        return
    everyone = coordinator.exchange(texts)
    first, second = everyone[0], everyone[other]
    differences = [
        f"\n  {subject}: {first.get(subject, 'absent')} on rank 0, "
        f"but {second.get(subject, 'absent')} on rank {other}"
        for subject in first | second
        if first.get(subject) != second.get(subject)
    ]
    raise ValueError(
        "The ranks built different models or passed different options. Every rank must give "
        f"fs.init the same.{listing(differences, 5) or ' Their parameters differ in order.'}"
    )
