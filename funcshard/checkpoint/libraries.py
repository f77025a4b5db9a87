"""What transformers, diffusers and peft expect to find in a folder.

None of them is imported unless the model is one of theirs.
"""

import copy
import re
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import nn

from funcshard.formats.writing import SUFFIX
from funcshard.module.slots import Tree
from funcshard.runtime.messages import listing
from funcshard.weights import pretrained
from funcshard.weights.adapters import CONFIG, PREFIX, active_adapters
from funcshard.weights.files import PIPELINE_ADAPTER, open_weights
from funcshard.weights.names import unwrap


class Plain:
    """The conventions for any module."""

    stem = "model"
    splits = True
    """Whether its loader reads an index of several files."""
    partial = False
    """Whether it leaves out the weights of a base model."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def check_folder(self, folder: Path) -> None:
        """A loader that finds both a model and an adapter there would combine them."""
        other = folder / (pretrained.CONFIG if self.partial else CONFIG)
        if other.exists():
            kind = "a whole model" if self.partial else "an adapter"
            raise FileExistsError(f"{other} is that of {kind}. Export to another folder.")

    def entries(self, state_dict: Tree) -> Tree:
        """The part of `state_dict` to write, under the keys that the loader wants."""
        return state_dict

    def write_config(self, folder: Path, dtype: torch.dtype | None) -> None:
        """`dtype` is the widest among the exported floating-point parameters."""

    def finish(self, folder: Path) -> None:
        """Called once the weights are in `folder`."""


class _Transformers(Plain):
    def entries(self, state_dict: Tree) -> Tree:
        return pretrained.as_saved(self.model, state_dict)

    def write_config(self, folder: Path, dtype: torch.dtype | None) -> None:
        pretrained.save_configs(self.model, folder, dtype)


class _Diffusers(Plain):
    stem = "diffusion_pytorch_model"

    def write_config(self, folder: Path, dtype: torch.dtype | None) -> None:
        self.model.save_config(folder)


class _Adapter(Plain):
    """A `PeftModel`, or a model that was given an adapter with `add_adapter`."""

    stem = "adapter_model"
    splits = False
    partial = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        active = active_adapters(model)
        if len(active) != 1:
            raise ValueError(
                f"A folder holds one adapter, and these are active: {listing(active) or 'none'}. "
                "Choose one with `set_adapter` first."
            )
        self._name = active[0]
        if model.peft_config[self._name].is_prompt_learning:
            raise ValueError(
                "peft computes a learned prompt when it saves it, which fs.export cannot follow. "
                "Use `fs.to_module(state).save_pretrained(path)`."
            )

    def entries(self, state_dict: Tree) -> Tree:
        from peft import PeftModel, get_peft_model_state_dict

        prefix = "" if isinstance(self.model, PeftModel) else PREFIX
        found = get_peft_model_state_dict(self.model, state_dict, self._name)
        return {prefix + key: tensor for key, tensor in found.items()}

    def write_config(self, folder: Path, dtype: torch.dtype | None) -> None:
        config = copy.deepcopy(self.model.peft_config[self._name])
        config.inference_mode = True
        base = _base(self.model)
        # How peft's auto classes find the base's class when there is no task to tell it by.
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)


class _PipelineAdapter(_Adapter):
    """An adapter of a diffusers pipeline's `component`, whose loader reads a file of its own."""

    def __init__(self, model: Any, component: str) -> None:
        super().__init__(model)
        self._prefix = component and f"{component}."

    def check_folder(self, folder: Path) -> None:
        super().check_folder(folder)
        self._check_file(folder / PIPELINE_ADAPTER)

    def _check_file(self, file: Path) -> None:
        stored = open_weights(file) if file.is_file() else {}
        if others := [key for key in stored if not key.startswith(self._prefix)]:
            raise FileExistsError(
                f"{file} holds the adapter of another part of the pipeline, with "
                f"{listing(others, 3)}. Export to another folder."
            )

    def finish(self, folder: Path) -> None:
        from diffusers.loaders.lora_base import LoraBaseMixin

        tensors = load((folder / (self.stem + SUFFIX)).read_bytes())
        settings = self.model.peft_config[self._name].to_dict()
        LoraBaseMixin.write_lora_layers(
            {self._prefix + key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()},
            str(folder),
            is_main_process=True,
            weight_name=PIPELINE_ADAPTER,
            save_function=None,  # type: ignore[arg-type]
            safe_serialization=True,
            lora_adapter_metadata={self._prefix + key: value for key, value in settings.items()},
        )


class _PipelineFile(_PipelineAdapter):
    """Only that file, for a path that has its name."""

    stem = PIPELINE_ADAPTER.removesuffix(SUFFIX)

    def check_folder(self, folder: Path) -> None:
        self._check_file(folder / (self.stem + SUFFIX))

    def write_config(self, folder: Path, dtype: torch.dtype | None) -> None:
        pass


MAIN_STEMS = {kind.stem for kind in (Plain, _Diffusers, _Adapter, _PipelineFile)}
"""The names of the weights that a loader takes from a folder."""


def _base(model: Any) -> nn.Module:
    return unwrap(model.get_base_model() if hasattr(model, "get_base_model") else model)


def _component(model: nn.Module, path: str) -> str | None:
    """What a pipeline's LoRA loader calls `model`: `""` if it has no name, `None` if no part."""
    name = path.rpartition(".")[2]
    if not pretrained.is_from("diffusers", base := _base(model)):
        return name if name.startswith("text_encoder") and "diffusers" in sys.modules else None
    classes = " ".join(kind.__name__ for kind in type(base).__mro__)
    return (
        "unet"
        if "UNet" in classes
        else "transformer"
        if re.search("Transformer|DiT", classes)
        else ""
    )


def conventions(model: nn.Module, path: str, target: Path) -> Plain:
    """For the submodule at `path` of a state's model."""
    has_adapter = bool(getattr(model, "peft_config", None))
    component = _component(model, path) if has_adapter else None
    if target.name == PIPELINE_ADAPTER and component is not None:
        return _PipelineFile(model, component)
    if target.name.endswith(SUFFIX):
        return Plain(model)
    if has_adapter:
        return _Adapter(model) if component is None else _PipelineAdapter(model, component)
    if pretrained.is_from("transformers", model):
        return _Transformers(model)
    return _Diffusers(model) if pretrained.is_from("diffusers", model) else Plain(model)
