"""transformers' decoders, split from their first layer to their last norm.

The model makes its masks and positions for the whole sequence, and attention sees all of it. So
padding, packing and sliding windows need nothing here.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from funcshard.context import logits, ulysses
from funcshard.context.group import ContextGroup
from funcshard.context.sites import Arguments, Site, check_no_hooks, tensors_in
from funcshard.module.remat import is_switched_on, recomputing
from funcshard.module.slots import having, patched_forward

_KEYWORD = "split_sequence"
"""A layer hands its keywords on to attention, also when it is recomputed."""
MODELS = (
    *("cohere", "cohere2", "deepseek_v2", "deepseek_v3", "exaone4", "gemma", "gemma2"),
    *("gemma3_text", "glm4", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2"),
    *("olmoe", "phi", "phi3", "qwen2", "qwen2_5_vl_text", "qwen2_moe", "qwen2_vl_text", "qwen3"),
    *("qwen3_moe", "smollm3", "starcoder2"),
)
"""Each is tested against plain PyTorch. Another's layers may count positions, as Llama 4's do."""
_ABOUT_PARTS = ("output_attentions", "output_router_logits")


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Those of a decoder, and none of any other module."""
    if not isinstance(module, PreTrainedModel) or module.config.is_encoder_decoder:
        return []
    lists = (child for child in module.children() if isinstance(child, nn.ModuleList))
    layers = [each for items in lists for each in items.modules()]
    layers = [each for each in layers if isinstance(each, GradientCheckpointingLayer)]
    is_causal = (
        getattr(inner, "is_causal", False) for layer in layers for inner in layer.modules()
    )
    is_text_encoder = module.config.model_type.startswith(("clip", "siglip"))
    return layers if any(is_causal) and not is_text_encoder else []


class DecoderPlan:
    def __init__(self, root: nn.Module, decoder: Any, ranks: int) -> None:
        self._decoder, self.blocks, config = decoder, layers_of(decoder), decoder.config
        if config.model_type not in MODELS:
            _refuse(decoder, f"of transformers' decoders, it takes {', '.join(MODELS)}")
        ulysses.check_heads(config.num_attention_heads, ranks)
        owners = (each for each in root.modules() if isinstance(each, PreTrainedModel))
        owners = (each for each in owners if each.can_generate() and decoder in each.modules())
        self._owners = [each for each in owners if each.get_output_embeddings() is not None]

    @contextmanager
    def applied(self, group: ContextGroup) -> Iterator[list[Site]]:
        decoder, call = self._decoder, _Call(group, self._decoder, self.blocks)
        norm = getattr(decoder, "norm", None)
        sites = [Site(decoder, call.enter, call.leave)]
        sites += [Site(layer, call.before_layer, call.after_layer) for layer in self.blocks]
        sites += [Site(norm or self.blocks[-1], after=call.gather)]
        sites.insert(1, sites.pop())  # The last layer's result is checked, and then joined.
        name = decoder.config._attn_implementation
        with ExitStack() as stack:
            stack.enter_context(_attending(name))
            # Some versions recompute all of a layer's call, which would split its input again.
            switched = list(filter(is_switched_on, self.blocks))
            for layer in switched:
                stack.enter_context(having(layer, "gradient_checkpointing", False))
            stack.enter_context(recomputing(switched))
            for owner in self._owners:
                if owner.loss_function is ForCausalLMLoss:
                    head = owner.get_output_embeddings()
                    stack.enter_context(patched_forward([head], partial(logits.deferring, group)))
                    loss = partial(logits.loss, ForCausalLMLoss)
                    stack.enter_context(having(owner, "_loss_function", loss))
            yield sites


def _refuse(decoder: nn.Module, reason: str) -> None:
    raise ValueError(f"context_parallel cannot split a {type(decoder).__name__}: {reason}.")


class _Call:
    def __init__(self, group: ContextGroup, decoder: Any, layers: list[nn.Module]) -> None:
        self.group, self._decoder, self._layers = group, decoder, layers
        self._may_split = self._is_split = False
        self._length = 0
        self.has_attended = False

    def enter(self, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        """With the caller's cache, as in generation, every rank runs the whole sequence."""
        decoder = self._decoder
        self._may_split = not any(isinstance(each, Cache) for each in (*args, *kwargs.values()))
        self._is_split, self._length = False, 0
        for name in _ABOUT_PARTS if self._may_split else ():
            if kwargs.get(name) or (kwargs.get(name) is None and getattr(decoder.config, name, 0)):
                _refuse(decoder, f"{name} would cover only a part of the sequence. Turn it off")
        if self._may_split:
            check_no_hooks(self._layers)
            self.group.check_alike(
                tensors_in((args, kwargs)), f"inputs to {type(decoder).__name__}"
            )
        return args, kwargs

    def before_layer(self, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        hidden = args[0] if args else kwargs["hidden_states"]
        if self._may_split and hidden.shape[1] >= self.group.size:
            self._is_split, self._length = True, hidden.shape[1]
            hidden = ulysses.split(self.group, hidden, 1)
        self._may_split = self.has_attended = False
        if not self._is_split:
            return args, kwargs
        kwargs = kwargs | {_KEYWORD: self} | ({} if args else {"hidden_states": hidden})
        if (rotary := kwargs.get("position_embeddings")) is not None:
            kwargs["position_embeddings"] = optree.tree_map(self._positions, rotary)
        return (hidden, *args[1:]) if args else (), kwargs

    def _positions(self, table: Tensor) -> Tensor:
        """A view, since every layer gets the same."""
        dim = next(d for d in (-2, *range(table.ndim)) if table.shape[d] == self._length)
        return table.tensor_split(self.group.size, dim)[self.group.index]

    def after_layer(self, result: Any) -> Any:
        if self._is_split and not self.has_attended:
            _refuse(self._decoder, "a layer does not attend through transformers' interface")
        return result

    def gather(self, result: Any) -> Any:
        if not self._is_split:
            return result
        self._is_split = False
        if isinstance(result, Tensor):
            return ulysses.gather(self.group, result, 1)
        return ulysses.gather(self.group, result[0], 1), *result[1:]

    def leave(self, result: Any) -> Any:
        """The model has recorded its layers' results, and made a cache, from this rank's part."""
        if self._is_split:
            _refuse(self._decoder, "it has not run its last layer")
        self._may_split = False
        if not self._length:
            return result

        def whole(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(whole, value))
            if isinstance(value, Cache):
                return _NoCache()
            is_part = isinstance(value, Tensor) and value.shape[1] != self._length
            return ulysses.gather(self.group, value, 1) if is_part else value

        if isinstance(result, tuple):
            return whole(result)
        return type(result)(**{key: whole(value) for key, value in result.items()})


class _NoCache(Cache):
    """In place of one with a part of the keys. A later call would take `None` for a fresh start."""

    def __init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return "<no cache, since the sequence was split>"

    @property
    def layers(self) -> Any:  # type: ignore[override]
        raise ValueError(
            "context_parallel has split this sequence, so there is no cache of it. Pass the first "
            "call past_key_values=DynamicCache(), and each rank runs the whole sequence."
        )


@contextmanager
def _attending(name: str) -> Iterator[None]:
    """A model that is not split has no such keyword, and gets the function that it would have."""
    before = ALL_ATTENTION_FUNCTIONS.get(name)
    ALL_ATTENTION_FUNCTIONS[name] = partial(_attend, before)
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]
        if before is not None and ALL_ATTENTION_FUNCTIONS.get(name) is not before:
            ALL_ATTENTION_FUNCTIONS[name] = before


@torch.compiler.disable
def _attend(
    function: Callable[..., Any] | None,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> Any:
    # Each model's file has its own eager function.
    inner = function or sys.modules[type(module).__module__].eager_attention_forward
    if (call := kwargs.pop(_KEYWORD, None)) is None:
        return inner(module, query, key, value, attention_mask, **kwargs)
    call.has_attended, mask = True, ulysses.own_heads(call.group, attention_mask)

    def attend(*whole: Tensor) -> Tensor:
        stand_in = copy.copy(module)
        vars(stand_in)["num_key_value_groups"] = whole[0].shape[2] // whole[1].shape[2]
        return inner(stand_in, *(each.transpose(1, 2) for each in whole), mask, **kwargs)[0]

    parts = (each.transpose(1, 2) for each in (query, key, value))
    return ulysses.attention(call.group, attend, *parts), None
