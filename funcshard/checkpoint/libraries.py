"""What transformers, diffusers and peft expect to find in a folder.

None of them is imported unless the model is one of theirs.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from funcshard.module.slots import Tree
from funcshard.runtime.messages import listing
from funcshard.weights.adapters import CONFIG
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
        other = folder / ("config.json" if self.partial else CONFIG)
        if other.exists():
            kind = "a whole model" if self.partial else "an adapter"
            raise FileExistsError(f"{other} is that of {kind}. Export to another folder.")

    def entries(self, state_dict: Tree) -> Tree:
        """The part of `state_dict` to write, under the keys that the loader wants."""
        return state_dict

    def write_config(self, folder: Path, dtype: torch.dtype | None) -> None:
        """`dtype` is the widest among the exported floating-point parameters."""


class _Transformers(Plain):
    def entries(self, state_dict: Tree) -> Tree:
        # A tie that the model does not declare would not be restored, so its copies stay.
        ties = getattr(self.model, "all_tied_weights_keys", {})
        return {
            key: tensor
            for key, tensor in state_dict.items()
            if ties.get(key, key) == key or state_dict.get(ties[key]) is not tensor
        }

    def write_config(self, folder: Path, dtype: torch.dtype | None) -> None:
        config = copy.deepcopy(self.model.config)
        config.architectures = [type(self.model).__name__]
        config.dtype = dtype  # `from_pretrained` converts the weights to this.
        config.save_pretrained(folder)
        if self.model.can_generate():
            # Its `save_pretrained` refuses settings that `generate` only warns about.
            self.model.generation_config.to_json_file(folder / "generation_config.json")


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
        active = getattr(model, "active_adapters", list(model.peft_config))
        active = active() if callable(active) else active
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

        prefix = "" if isinstance(self.model, PeftModel) else "base_model.model."
        found = get_peft_model_state_dict(self.model, state_dict, self._name)
        return {prefix + key: tensor for key, tensor in found.items()}

    def write_config(self, folder: Path, dtype: torch.dtype | None) -> None:
        config = copy.deepcopy(self.model.peft_config[self._name])
        config.inference_mode = True
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        base = unwrap(base)
        # How peft's auto classes find the base's class when there is no task to tell it by.
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)


def conventions(model: nn.Module) -> Plain:
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(model).__mro__}
    if getattr(model, "peft_config", None):
        return _Adapter(model)
    if ("transformers", "PreTrainedModel") in classes:
        return _Transformers(model)
    if ("diffusers", "ModelMixin") in classes:
        return _Diffusers(model)
    return Plain(model)
