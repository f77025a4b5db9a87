"""diffusers' transformers, split where their own plans say, around the attention that they use.

This is the only use of `_cp_plan`, of the registry of attention backends, and of a processor's
`_attention_backend` and `_parallel_config`. diffusers' own hooks are not used: they stay on the
model, need a GPU, and return a gradient that is only a part.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor, nn

from funcshard.context import ulysses
from funcshard.context.group import ContextGroup
from funcshard.context.sites import Arguments, Site, check_no_hooks, tensors_in
from funcshard.module.slots import having

MODELS = "Wan", "ChronoEdit", "Flux", "Flux2", "QwenImage", "LTXVideo"
"""Each is tested against plain PyTorch. Others have plans that leave some tensors whole."""
_BY_POSITION = "kv_cache_mode", "controlnet_block_samples", "controlnet_single_block_samples"


class DiffusersPlan:
    def __init__(self, model: Any, ranks: int) -> None:
        if not any(
            kind.__name__.partition("Transformer")[0] in MODELS for kind in type(model).mro()
        ):
            raise ValueError(
                f"context_parallel cannot split a {type(model).__name__}. Of diffusers' "
                f"transformers, it takes those of {', '.join(MODELS)}."
            )
        self._model, self.name, kinds = model, type(model).__name__, model._repeated_blocks
        self.blocks = [each for each in model.modules() if type(each).__name__ in kinds]
        self._rules = [
            (module, rule) for path, rule in model._cp_plan.items() for module in _at(model, path)
        ]
        self._attentions: list[Any] = [
            module
            for block in self.blocks
            for module in block.modules()
            if hasattr(module, "processor")
        ]
        for attention in self._attentions:
            ulysses.check_heads(getattr(attention, "heads", ranks), ranks)
        self._processors()

    def _processors(self) -> list[Any]:
        processors = {id(each.processor): each.processor for each in self._attentions}
        for processor in processors.values():
            if not hasattr(processor, "_parallel_config"):
                raise ValueError(
                    f"context_parallel cannot split a {type(processor).__name__}, whose attention "
                    "does not go through diffusers' dispatcher. Use the model's own processor."
                )
        return list(processors.values())

    @contextmanager
    def applied(self, group: ContextGroup) -> Iterator[list[Site]]:
        call = _Call(group)
        sites = [Site(self._model, partial(call.enter, self))]
        for module, rule in self._rules:
            if isinstance(rule, Mapping):
                names = [*inspect.signature(type(module).forward).parameters][1:]
                before, after = partial(call.split_inputs, rule, names), partial(call.split, rule)
                sites.append(Site(module, before, after))
            else:
                sites.append(Site(module, after=partial(call.gather, rule)))
        with ExitStack() as stack:
            for processor in self._processors():
                backend = _around(processor._attention_backend)
                stack.enter_context(having(processor, "_attention_backend", backend))
                stack.enter_context(having(processor, "_parallel_config", call))
            yield sites


def _at(module: Any, path: str) -> list[nn.Module]:
    """A `*` stands for each item of a list."""
    if not path:
        return [module]
    name, _, rest = path.partition(".")
    children = list(module) if name == "*" else [getattr(module, name)]
    return [found for child in children for found in _at(child, rest)]


class _Call:
    def __init__(self, group: ContextGroup) -> None:
        self.group, self.is_split = group, False
        """Not if the loss calls only parts of the model."""
        self.has_attended = False

    def enter(self, plan: DiffusersPlan, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        name = plan.name
        if given := [key for key in _BY_POSITION if kwargs.get(key) is not None]:
            raise ValueError(f"context_parallel cannot split a {name} that is given {given[0]}.")
        check_no_hooks(plan.blocks)
        self.group.check_alike(tensors_in((args, kwargs)), f"inputs to {name}")
        self.is_split, self.has_attended = True, False
        return args, kwargs

    def split_inputs(
        self, rules: Mapping, names: list[str], args: tuple, kwargs: dict
    ) -> Arguments:
        def cut(name: str | None, value: Any) -> Any:
            if (rule := rules.get(name)) is None or getattr(rule, "split_output", False):
                return value
            if isinstance(value, list | tuple):
                return type(value)(map(self._part, value, rule))
            return self._part(value, rule)

        named = zip([*names, *[None] * len(args)], args, strict=False)
        return tuple(cut(*pair) for pair in named), {k: cut(k, v) for k, v in kwargs.items()}

    def split(self, rules: Mapping, result: Any) -> Any:
        if not any(isinstance(key, int) for key in rules):
            return result
        if isinstance(result, Tensor):
            return self._part(result, rules[0])
        return tuple(self._part(each, rules.get(at)) for at, each in enumerate(result))

    def _part(self, value: Any, rule: Any) -> Any:
        if not (self.is_split and rule and isinstance(value, Tensor)):
            return value
        if rule.expected_dims not in (None, value.ndim):  # Such as one timestep for each example.
            return value
        if (length := value.shape[rule.split_dim]) < self.group.size:
            raise ValueError(
                f"context_parallel={self.group.size} cannot split a sequence of {length} tokens."
            )
        return ulysses.split(self.group, value, rule.split_dim)

    def gather(self, rules: Any, result: Any) -> Any:
        if isinstance(rules, list | tuple) and not isinstance(result, Tensor):
            return tuple(map(self.gather, rules, result))
        rule = rules[0] if isinstance(rules, list | tuple) else rules
        if rule is None or not self.is_split:
            return result
        if not self.has_attended:
            raise ValueError(
                "context_parallel split this model's sequence, but no attention went through "
                "diffusers' dispatcher, so its parts never met. Use the model's own processors."
            )
        return ulysses.gather(self.group, result, rule.gather_dim)


@cache
def _around(backend: Any) -> Any:
    """The name of a backend that wraps `backend`. The names are an enum, which has no room."""
    name = str.__new__(AttentionBackendName, f"{backend} on a split sequence")
    vars(name).update(_name_=str.__str__(name), _value_=str.__str__(name))

    @torch.compiler.disable
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        _parallel_config: _Call | None = None,
    ) -> Tensor:
        options: Any = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
        options |= {"enable_gqa": enable_gqa, "backend": backend}
        inner: Any = partial(dispatch_attention_fn, **options)
        if _parallel_config is None or not _parallel_config.is_split:  # As for cross-attention.
            return inner(query, key, value, attn_mask=attn_mask)
        group, _parallel_config.has_attended = _parallel_config.group, True
        mask = attn_mask if attn_mask is None else _for_all_keys(group, attn_mask, key.shape[1])
        return ulysses.attention(group, partial(inner, attn_mask=mask), query, key, value)

    attention_dispatch._AttentionBackendRegistry.register(name)(attend)
    return name


def _for_all_keys(group: ContextGroup, mask: Tensor, keys: int) -> Tensor:
    if mask.shape[-1] != keys or (mask.ndim > 2 and mask.shape[-2] > 1):
        raise ValueError(
            f"context_parallel cannot split an attention mask of shape {list(mask.shape)}. It "
            "takes a mask of keys that the model's plan splits with them."
        )
    return ulysses.own_heads(group, ulysses.gather(group, mask, -1))
