"""The steps of `from_pretrained` and `save_pretrained`, taken one at a time.

Those two hold a whole model. This is the only code that calls the parts of transformers and
diffusers that they are made of, most of which are not public.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from funcshard.formats.bounded import parsing, read_json
from funcshard.module.slots import Slots, Tree
from funcshard.weights.files import Stored, computed
from funcshard.weights.names import bare_name, join, own_names, without_wrappers
from funcshard.weights.traced import Recipe, Trace

CONFIG = "config.json"
# Parts of a base model that only some tasks use, and that the files of other tasks lack.
_FOR_SOME_TASKS = {"pooler", "masked_spec_embed"}
_BASES = {"transformers": "PreTrainedModel", "diffusers": "ModelMixin"}


def is_from(library: str, module: nn.Module) -> bool:
    """Whether it is a model of that library, which is not imported to find out."""
    classes = (kind for kind in type(module).__mro__ if kind.__name__ == _BASES[library])
    return any(kind.__module__.partition(".")[0] == library for kind in classes)


def _models(library: str, root: nn.Module) -> Iterator[tuple[str, Any]]:
    """The outermost ones, each with what the bare names of its tensors start with."""
    own_name, seen = own_names(root), set()
    for path, module in root.named_modules():
        if module not in seen and is_from(library, module):
            seen.update(module.modules())
            yield bare_name(own_name(join(path, ""))), module


def _tensors(model: nn.Module) -> Tree:
    """By the names that they have without peft's and torch's wrappers."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    own_name = own_names(model)
    return {bare_name(own_name(name)): tensor for name, tensor in named}


def has_config(file: Path) -> bool:
    """Whether it has the weights of a transformers folder, and is not just kept in one."""
    return file.name.startswith("model") and file.with_name(CONFIG).is_file()


def converted(root: nn.Module, stored: Mapping[str, Stored], has_config: bool) -> dict[str, Stored]:
    """`stored` with the names and layouts that the libraries give it as they load it."""
    result = dict(stored)
    for library in _BASES:
        for prefix, model in _models(library, root):
            keys = [key for key in result if key.startswith(prefix)]
            part = {key.removeprefix(prefix): result.pop(key) for key in keys}
            if library == "diffusers":
                with without_wrappers(model):
                    model._fix_state_dict_keys_on_load(part)
            else:
                part = _convert(model, part, has_config and not prefix)
            result |= {prefix + key: entry for key, entry in part.items()}
    return result


def _convert(model: Any, stored: dict[str, Stored], has_config: bool) -> dict[str, Stored]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    wanted = _tensors(model)
    with without_wrappers(model):
        table = get_model_conversion_mapping(model)
    renamings = [rule for rule in table if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in table if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    renamed = {
        key: loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        for key in sorted(stored, key=loading.dot_natural_key)
    }
    is_current = all(key in wanted for key, (name, _) in renamed.items() if name in wanted)
    if is_current and not has_config and not wanted.keys().isdisjoint(stored):
        return stored  # A plain `state_dict`. Some conversions keep the name, and would spoil it.
    result: dict[str, Stored] = {}
    jobs: dict[str, Any] = {}
    blanks: Tree = {}
    for key, (name, pattern) in renamed.items():
        if name not in wanted:  # It may yet be an adapter's, or a part of a quantised weight.
            result.setdefault(key, stored[key])
            if pattern is None:
                result.setdefault(name, stored[key])
        elif pattern is None:
            result[name] = stored[key]
        else:
            blanks[key] = torch.empty(stored[key].shape, device="meta")
            if name not in jobs:
                jobs[name] = copy.deepcopy(by_pattern[pattern])
            jobs[name].add_tensor(name, key, pattern, blanks[key])

    trace = Trace(blanks)
    for first, job in jobs.items():
        complaint = f"transformers cannot convert what `weights` holds for {first}"
        with parsing(complaint, "Load the model with from_pretrained."), without_wrappers(model):
            with trace:
                made = job.convert(first, model=model, config=model.config)
            for name, value in made.items():
                blank = value[0] if isinstance(value, list) else value
                if (recipe := trace.recipe(blank)) is None:
                    raise ValueError("it works in place")
                sources = [stored[key] for key in recipe.sources]
                result[name] = computed(sources, blank.shape, partial(_compute, recipe, stored))
    # So that the model is saved under the names that these files have. An adapter's do not count.
    if has_config and not wanted.keys().isdisjoint(result):
        model._weight_conversions = [rule for rule in table if rule.was_used()]
    return result


def _compute(recipe: Recipe, stored: Mapping[str, Stored]) -> Tensor:
    return recipe.compute({key: stored[key].view(...) for key in recipe.sources}, {})


def as_saved(model: Any, state_dict: Tree) -> Tree:
    """The `state_dict` of a transformers model, with the names and layouts of its files."""
    from transformers.core_model_loading import revert_weight_conversion

    # A tie that the model does not declare would not be restored, so its copies stay.
    ties, ignored = model.all_tied_weights_keys, model._keys_to_ignore_on_save or ()
    kept = {
        key: tensor
        for key, tensor in state_dict.items()
        if ties.get(key, key) == key or state_dict.get(ties[key]) is not tensor
        if key not in ignored
    }
    return revert_weight_conversion(model, kept)


def declared_ties(root: nn.Module) -> dict[str, tuple[dict[str, str], str]]:
    """By bare name, each weight that a config ties to another, with its table and key there."""
    return {
        prefix + key: (model.all_tied_weights_keys, key)
        for prefix, model in _models("transformers", root)
        for key in model.all_tied_weights_keys
    }


def keep_in_fp32(slots: Slots) -> bool:
    """Widen the tensors on `meta` that transformers never loads in 16 bits. Whether any were."""
    widened = False
    for _, model in _models("transformers", slots.model):
        from transformers.core_model_loading import build_glob_alternation

        if plan := model._get_dtype_plan(model.dtype):
            pattern, *_ = build_glob_alternation(list(plan))
            for name, tensor in _tensors(model).items():
                is_narrow = tensor.is_floating_point() and tensor.itemsize == 2
                if tensor.is_meta and is_narrow and pattern.search(name):
                    tensor.data, widened = tensor.data.float(), True
    return widened


def expected_absent(root: nn.Module, folders: list[Path]) -> set[str]:
    """The bare names that `folders` need not hold. A head is one if they are of another task."""
    names = set()
    for prefix, model in _models("transformers", root):
        saved_as = _architectures(folders) if not prefix else set()
        classes = {kind.__name__ for kind in type(model).__mro__}
        has_new_head = saved_as and not saved_as & classes and model.base_model is not model
        patterns = [*model._keys_to_ignore_on_load_missing]
        patterns += map(re.escape, model._keys_to_ignore_on_save)
        for name in _tensors(model):
            is_head = not name.startswith(f"{model.base_model_prefix}.")
            is_optional = saved_as and _FOR_SOME_TASKS & {*name.split(".")}
            if (
                (has_new_head and is_head)
                or is_optional
                or any(re.search(p, name) for p in patterns)
            ):
                names.add(prefix + name)
    return names


def _architectures(folders: list[Path]) -> set[str]:
    names = set()
    for file in (folder / CONFIG for folder in folders):
        with parsing(f"{file} is not a model's config"):
            names |= set(read_json(file).get("architectures") or ())
    return names


def load_generation_config(root: nn.Module, folder: Path) -> None:
    """Settings that the user has made on the model stay, as if made after `from_pretrained`."""
    for prefix, model in _models("transformers", root):
        if prefix or not model.can_generate():
            continue
        own, edits = model.generation_config, {}
        if getattr(own, "_original_object_hash", None) != hash(own):
            first = type(own).from_model_config(model.config).to_dict()
            edits = {k: getattr(own, k) for k, v in own.to_diff_dict().items() if first.get(k) != v}
        unused = dict.fromkeys(("cache_dir", "proxies", "token", "revision", "trust_remote_code"))
        options = {"force_download": False, "local_files_only": True, "subfolder": "", **unused}
        model.adjust_generation_fn(None, False, None, str(folder), **options)
        vars(model.generation_config).update(edits)


def save_configs(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Run a transformers model's `save_pretrained` on a copy of it that has no weights to write."""
    from transformers.utils.logging import set_tqdm_hook

    shell = copy.copy(model)
    vars(shell).update(config=copy.deepcopy(model.config), state_dict=lambda *_, **__: {})
    hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        type(model).save_pretrained(shell, str(folder))
    except ValueError as error:
        # It refuses settings that `generate` only warns about, which must not cost a run.
        if "GenerationConfig is invalid" not in str(error):
            raise
        model.generation_config.to_json_file(folder / "generation_config.json")
    finally:
        set_tqdm_hook(hook)
    (folder / "model.safetensors").unlink(missing_ok=True)
    shell.config.dtype = dtype  # `from_pretrained` converts the weights to this.
    shell.config.save_pretrained(folder)
