"""An Accelerate loop on funcshard: `Accelerator = sharded(accelerate.Accelerator)`.

Of accelerate's private names, it takes only `Accelerator._optimizers`.
"""

from typing import Any, TypeVar

from accelerate import Accelerator

from funcshard.integrations.accelerate._accelerator import ShardedAccelerator
from funcshard.integrations.options import check_options, subclass_of

__all__ = ["sharded"]

T = TypeVar("T", bound=Accelerator)

_OWNED = {
    "optimizer": "Pass it to `prepare`.",
    "trainable": "Set `requires_grad` on the model's parameters.",
    "device": "The accelerator chooses it.",
}


def sharded(accelerator_class: type[T], **init_options: Any) -> type[T]:
    """A subclass of `accelerator_class` that trains through funcshard, and is used in the same way.

    Args:
        accelerator_class: `accelerate.Accelerator`, or a subclass of it.
        init_options: Those of `fs.init`, such as `shard="params"` or `memory="auto"`. The
            optimizers come from `prepare`, and the device and precision from the accelerator.
    """
    check_options("sharded", init_options, _OWNED)
    return subclass_of(accelerator_class, Accelerator, ShardedAccelerator, init_options)
