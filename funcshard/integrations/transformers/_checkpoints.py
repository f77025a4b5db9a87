"""What a trainer's checkpoint holds in place of its pickles, and finding one to resume from."""

import json
import logging
import shutil
from pathlib import Path

import funcshard as fs

logger = logging.getLogger("funcshard")

_FOREIGN = "optimizer.pt", "optimizer.bin", "scheduler.pt", "global_step*"


def parts_of(checkpoint: str) -> Path:
    """A folder of its own, since `from_pretrained` and the Hub take the files beside it."""
    return Path(checkpoint, "funcshard")


def check_resumable(checkpoint: str) -> None:
    if not _is_finished(Path(checkpoint)):
        raise FileNotFoundError(
            f"{checkpoint} is no finished checkpoint, since it has no whole trainer_state.json. "
            "Pass resume_from_checkpoint=True for the newest that is."
        )
    if pickles := _foreign(checkpoint):
        raise ValueError(
            f"{pickles[0]} is a pickle from another trainer, which funcshard does not read. Load "
            "that checkpoint's weights with from_pretrained, and train without resuming."
        )


def clear(checkpoint: str) -> None:
    """Before a folder is written again, remove what would pair an earlier run with new weights."""
    # The folder counts as unfinished from the first removal on.
    for path in (
        Path(checkpoint, "trainer_state.json"),
        parts_of(checkpoint),
        *_foreign(checkpoint),
    ):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _foreign(checkpoint: str) -> list[Path]:
    return [file for pattern in _FOREIGN for file in Path(checkpoint).glob(pattern)]


def newest(output_dir: str) -> str:
    """The stock trainer would take a folder that a kill has left half written."""
    found = Path(output_dir).glob("checkpoint-*")
    steps = {int(step): f for f in found if (step := f.name.partition("-")[2]).isdecimal()}
    for _, folder in sorted(steps.items(), reverse=True):
        if _is_finished(folder):
            return str(folder)
        if fs.rank() == 0:
            logger.warning("%s was never finished, so it is passed over.", folder)
    raise ValueError(f"{output_dir} has no finished checkpoint. Train without resuming.")


def _is_finished(folder: Path) -> bool:
    """The trainer writes this file last."""
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
        return False
    return True
