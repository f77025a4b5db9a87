"""transformers' `Trainer` and TRL's trainers, on funcshard.

The stock loop runs unchanged. These are all the private names of other libraries that it takes:

- Methods of `Trainer` that are overridden: `_move_model_to_device`, `_prepare_for_training`,
  `_maybe_log_save_evaluate`, `_save`, `_save_checkpoint`, `_save_optimizer_and_scheduler`,
  `_save_scaler`, `_save_rng_state`, `_load_from_checkpoint`, `_load_rng_state` and
  `_load_best_model`.
- Attributes: `Trainer._tr_loss`, `Trainer._globalstep_last_logged`, `Trainer._get_output_dir`,
  `Trainer._load_optimizer_and_scheduler`, `Trainer._load_scaler` and `Accelerator._optimizers`.
- Methods of `Trainer` that a subclass may not override: `_clip_grad_norm`, `_get_grad_norm` and
  `_run_epoch`.
"""

import types
from typing import Any, TypeVar, cast

from transformers import Trainer

from funcshard.integrations.transformers._refusals import check_class, check_options
from funcshard.integrations.transformers._trainer import ShardedTrainer
from funcshard.runtime.messages import shortened

__all__ = ["sharded"]

T = TypeVar("T", bound=Trainer)


def sharded(trainer_class: type[T], **init_options: Any) -> type[T]:
    """A subclass of `trainer_class` that trains through funcshard, and is used in the same way.

    Args:
        trainer_class: `transformers.Trainer` or a subclass, such as TRL's `SFTTrainer`.
        init_options: Those of `fs.init`, such as `shard="params"` or `ema=fs.EMA(0.999)`. The
            optimizer, precision, seed and timeout follow from the training arguments.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TypeError(
            "sharded takes transformers.Trainer or a subclass of it, not "
            f"{shortened(repr(trainer_class), 80)}. "
            "Write sharded(Trainer)(model, args, ...)."
        )
    if issubclass(trainer_class, ShardedTrainer):
        raise TypeError(f"{trainer_class.__name__} is sharded already. Pass the class it is from.")
    check_class(trainer_class)
    check_options(init_options)
    # It goes right above `Trainer`, so a subclass's methods run first and reach it by `super()`.
    bases = (ShardedTrainer,) if trainer_class is Trainer else (trainer_class, ShardedTrainer)
    members = {"_init_options": init_options, "__module__": __name__}
    name = f"Sharded{trainer_class.__name__}"
    return cast(type[T], types.new_class(name, bases, exec_body=lambda body: body.update(members)))
