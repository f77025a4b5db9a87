"""Finding the models in a module whose sequences can be split."""

import sys

from torch import nn

from funcshard.context.sites import Plan
from funcshard.runtime.messages import check_count


def plans_for(model: nn.Module, ranks: int, world_size: int) -> list[Plan]:
    """Beside a diffusion transformer, a decoder is a text encoder, and runs whole on each rank."""
    check_count("context_parallel", ranks)
    if world_size % ranks:
        raise ValueError(f"context_parallel={ranks} must divide the number of ranks, {world_size}.")
    if ranks == 1:
        return []
    plans: list[Plan] = []
    if planned := [each for each in with_plans(model) if each._cp_plan]:
        from funcshard.context.of_diffusers import DiffusersPlan

        plans = [DiffusersPlan(each, ranks) for each in planned]
    elif "transformers" in sys.modules:
        from funcshard.context.of_transformers import DecoderPlan, layers_of

        plans = [DecoderPlan(model, each, ranks) for each in model.modules() if layers_of(each)]
    if not plans:
        raise ValueError(
            f"context_parallel cannot split a {type(model).__name__}. It takes a model that holds "
            "one of the usual decoders of transformers, such as Llama or Qwen, or a transformer of "
            "diffusers such as Wan or Flux. The manual's page on long sequences lists them."
        )
    return plans


def with_plans(model: nn.Module) -> list[nn.Module]:
    """diffusers' models. A wrapper forwards attributes, and so would count again."""
    return [each for each in model.modules() if hasattr(type(each), "_cp_plan")]


def check_not_split(models: list[nn.Module]) -> None:
    """Given those `with_plans`."""
    for model in models:
        if vars(model).get("_parallel_config") is not None:
            raise ValueError(
                f"This {type(model).__name__} was split with enable_parallelism, which is for "
                "inference: its ranks would draw different noise, and get a part of the gradient. "
                "Leave that call out, and pass context_parallel to fs.init."
            )
