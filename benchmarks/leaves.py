"""How set-up and a step grow with the number of leaves: `python -m benchmarks.leaves`."""

import argparse
import cProfile
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import funcshard as fs

Meter = Callable[[Callable[[], Any]], tuple[Any, float]]


def tiny_layers(leaves: int) -> nn.Module:
    """Too small for arithmetic to matter, so what is measured is the overhead."""
    return nn.ModuleList(nn.Linear(8, 8) for _ in range(leaves // 2))


def loss(model: Any, batch: Tensor) -> Tensor:
    return torch.stack([layer(batch) for layer in model]).square().mean()


def milliseconds(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), (time.perf_counter() - start) * 1e3


def calls(work: Callable[[], Any]) -> tuple[Any, float]:
    """Unlike time, this does not depend on what else the machine is doing."""
    profile = cProfile.Profile()
    return profile.runcall(work), sum(entry.callcount for entry in profile.getstats())


def measure(leaves: int, meter: Meter, options: dict[str, Any]) -> dict[str, float]:
    model, blank = tiny_layers(leaves), tiny_layers(leaves).to("meta")
    costs = {"init on meta": meter(lambda: fs.init(blank, **options))[1]}
    with tempfile.TemporaryDirectory() as folder:
        save_file(model.state_dict(), f"{folder}/model.safetensors")
        costs["init from a file"] = meter(lambda: fs.init(blank, weights=folder, **options))[1]
    state, costs["init"] = meter(lambda: fs.init(model, **options))
    step, steps = fs.train_step(loss), []
    for _ in range(4):
        steps.append(meter(lambda: step(state.latest(), torch.ones(2, 8)))[1])
    return costs | {"step": statistics.median(steps[1:])}


def report(sizes: list[int], meter: Meter) -> None:
    for shard, transport in itertools.product(
        ["optimizer", "grads", "params"], ["peer", "collective"]
    ):
        options = {"shard": shard, "transport": transport, "device": "cpu"}
        measure(4, meter, options)  # Loads the code.
        few, many = (measure(leaves, meter, options) for leaves in sizes)
        for part in few if fs.rank() == 0 else ():
            print(
                f"{shard}, {transport}, {part}: {few[part]:,.0f} {meter.__name__} at {sizes[0]} "
                f"leaves, {many[part]:,.0f} at {sizes[1]} ({many[part] / few[part]:.1f} times)",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, nargs=2, default=[500, 5000])
    parser.add_argument("--nprocs", type=int, default=2)
    parser.add_argument("--calls", action="store_true", help="count function calls, and not time")
    args = parser.parse_args()
    fs.launch(report, args.leaves, calls if args.calls else milliseconds, nprocs=args.nprocs)


if __name__ == "__main__":
    main()
