"""Work on a checkpoint with no model and no job."""

import argparse
import sys

import torch

from funcshard.checkpoint import commands

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PATH = "a checkpoint, a run folder for its latest, or a checkpoint of a sharded trainer"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="funcshard", description=__doc__)
    add_command = parser.add_subparsers(dest="command", required=True).add_parser
    add = add_command("inspect", help="say what a checkpoint holds").add_argument
    add("path", help=_PATH)
    add("--verify", action="store_true", help="read every byte, and compare the checksums")
    add = add_command("export", help="write its weights as one safetensors file").add_argument
    add("path", help=_PATH)
    add("out", help="a new .safetensors file, or a folder to write model.safetensors into")
    add("--weights", default="params", help="params, ema, or the name of one of several averages")
    add("--part", help="the name of a state, if the checkpoint has several")
    add("--module", default="", help="a submodule, such as unet, to export as if it were the model")
    add("--trainable", action="store_true", help="leave out frozen leaves and buffers")
    add("--dtype", choices=_DTYPES, help="what to convert floating-point tensors to")
    options = vars(parser.parse_args(arguments))
    try:
        if options.pop("command") == "inspect":
            print(commands.inspect(**options))
        else:
            print(commands.export(dtype=_DTYPES.get(options.pop("dtype")), **options))
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"funcshard: {error}")


if __name__ == "__main__":
    main()
