"""What a trainer's checkpoint holds in place of its pickles, and finding one to resume from."""

import json
import logging
import zlib
from pathlib import Path

from transformers.trainer import (
    OPTIMIZER_NAME,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
    TRAINING_ARGS_NAME,
)
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

import funcshard as fs
from funcshard.checkpoint.folder import damage, delete, is_checkpoint, revalidate

logger = logging.getLogger("funcshard")

_OTHER_BACKENDS = "optimizer.bin", "optimizer_*/", "pytorch_model_fsdp*", "global_step*/"

# Without these files, a stock trainer would resume with a new optimizer and say nothing. To
# `torch.load` the text is a pickle that names a missing global, so its error quotes line two.
_NOTICE = (
    b"cfuncshard\n"
    b"This checkpoint's optimizer is in its folder `funcshard`. Resume it with "
    b"funcshard.integrations.transformers.sharded(Trainer)\n."
)


def parts_of(checkpoint: str) -> Path:
    """A folder of its own, since `from_pretrained` and the Hub take the files beside it."""
    return Path(checkpoint, "funcshard")


def has_parts(checkpoint: str) -> bool:
    """A stock trainer that has saved over this folder since leaves them there, out of date."""
    revalidate(parts := parts_of(checkpoint))
    if not (is_checkpoint(parts) or damage(parts)) or _has_stock_optimizer(checkpoint):
        return False
    # With `save_only_model` it writes no optimizer, but its arguments differ.
    then, now = fs.read_metadata(parts).get("arguments"), arguments_of(checkpoint)
    return None in (then, now) or then == now


def arguments_of(checkpoint: str) -> int | None:
    file = Path(checkpoint, TRAINING_ARGS_NAME)
    return zlib.crc32(file.read_bytes()) if file.is_file() else None


def _has_stock_optimizer(checkpoint: str) -> bool:
    if not (file := Path(checkpoint, OPTIMIZER_NAME)).is_file():
        return False
    with open(file, "rb") as stream:
        return stream.readline(64) != _NOTICE.splitlines(keepends=True)[0]


def has_stock_state(checkpoint: str) -> bool:
    return _has_stock_optimizer(checkpoint) and Path(checkpoint, SCHEDULER_NAME).is_file()


def leave_notices(checkpoint: str) -> None:
    for name in (OPTIMIZER_NAME, SCHEDULER_NAME):
        Path(checkpoint, name).write_bytes(_NOTICE)


def check_resumable(checkpoint: str) -> None:
    folder = Path(checkpoint)
    if not _is_finished(folder):
        raise FileNotFoundError(
            f"{checkpoint} is no finished checkpoint, since it has no whole trainer_state.json. "
            "Pass resume_from_checkpoint=True for the newest that is."
        )
    if has_parts(checkpoint) or has_stock_state(checkpoint):
        return
    if foreign := [file for pattern in _OTHER_BACKENDS for file in folder.glob(pattern)]:
        raise ValueError(
            f"{foreign[0]} is from DeepSpeed or FSDP, whose optimizer only they can read. Load "
            "that checkpoint's weights with from_pretrained, and train without resuming."
        )
    if (folder / OPTIMIZER_NAME).is_file() and not is_checkpoint(parts_of(checkpoint)):
        lost = SCHEDULER_NAME if _has_stock_optimizer(checkpoint) else "its folder `funcshard`"
        raise FileNotFoundError(
            f"{checkpoint} has lost {lost}, so the optimizer would start afresh. Restore that, or "
            f"remove {OPTIMIZER_NAME} to go on from the weights alone."
        )


def check_kind(output_dir: str, after: int, is_adapter: bool) -> None:
    """Loaders would take another model's files that stay in a folder for those of the new one."""
    other = CONFIG_NAME if is_adapter else ADAPTER_CONFIG_NAME
    own = ADAPTER_CONFIG_NAME if is_adapter else CONFIG_NAME
    for step, folder in _by_step(output_dir):
        if step > after and (folder / other).exists() and not (folder / own).exists():
            raise FileExistsError(
                f"{folder} is from a run of {'a whole model' if is_adapter else 'an adapter'}, "
                "and this run would save over it. Choose another output_dir, or remove that one."
            )


def clear(checkpoint: str, only_model: bool) -> None:
    """Before a folder is written again, see that no earlier run is paired with the new weights."""
    # It counts as unfinished from here on. The file is emptied, so that it keeps its mode.
    if (state := Path(checkpoint, TRAINER_STATE_NAME)).exists():
        state.write_bytes(b"")
    if only_model:  # Otherwise the save replaces these.
        for name in (OPTIMIZER_NAME, SCHEDULER_NAME):
            Path(checkpoint, name).unlink(missing_ok=True)
        if is_checkpoint(parts := parts_of(checkpoint)):
            delete(parts)


def _by_step(output_dir: str) -> list[tuple[int, Path]]:
    found = Path(output_dir).glob("checkpoint-*")
    steps = {int(step): f for f in found if (step := f.name.partition("-")[2]).isdecimal()}
    return sorted(steps.items(), reverse=True)


def newest(output_dir: str) -> str:
    """The stock trainer would take a folder that a kill has left half written."""
    for _, folder in _by_step(output_dir):
        if _is_finished(folder):
            return str(folder)
        if fs.rank() == 0:
            logger.warning("%s was never finished, so it is passed over.", folder)
    raise ValueError(f"{output_dir} has no finished checkpoint. Train without resuming.")


def _is_finished(folder: Path) -> bool:
    """The trainer writes this file last."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
        return False
    return True
