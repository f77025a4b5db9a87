"""transformers' `Trainer` and TRL's trainers, on funcshard.

The stock loop runs unchanged. These are all the private names of other libraries that it takes:

- Methods of `Trainer` that are overridden: `_move_model_to_device`, `_prepare_for_training`,
  `_get_dataloader`, `_prepare_inputs`, `_has_mixed_mesh_grads`, `_save`, `_save_checkpoint`,
  `_save_optimizer_and_scheduler`, `_save_scaler`, `_save_rng_state`, `_load_from_checkpoint`,
  `_load_rng_state` and `_load_best_model`.
- Attributes: `Trainer._tr_loss`, `Trainer._globalstep_last_logged`, `Trainer._get_output_dir`,
  `Trainer._load_optimizer_and_scheduler`, `Trainer._load_scaler` and `Accelerator._optimizers`.
- TRL's `_get_per_token_logps_and_entropies`, which runs with the weights bound.
"""

from typing import Any, TypeVar

from transformers import Trainer

from funcshard.integrations.options import check_options, subclass_of
from funcshard.integrations.transformers._trainer import ShardedTrainer

__all__ = ["sharded"]

_OWNED = {
    "model": "Pass the model to the trainer.",
    "optimizer": "Choose it with the `optim` argument, or the trainer's `optimizers`.",
    "trainable": "Set `requires_grad` on the model's parameters.",
    "device": "The training arguments choose it.",
}

T = TypeVar("T", bound=Trainer)


def sharded(trainer_class: type[T], **init_options: Any) -> type[T]:
    """A subclass of `trainer_class` that trains through funcshard, and is used in the same way.

    Args:
        trainer_class: `transformers.Trainer` or a subclass, such as TRL's `SFTTrainer`.
        init_options: Those of `fs.init`, such as `shard="params"` or `ema=fs.EMA(0.999)`. The
            optimizer, precision, seed and timeout follow from the training arguments.
    """
    check_options("sharded", init_options, _OWNED)
    return subclass_of(trainer_class, Trainer, ShardedTrainer, init_options)
