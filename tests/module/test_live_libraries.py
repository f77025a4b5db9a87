"""Hugging Face's own code runs on a module that follows a state, as on a plain one."""

import copy

import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_layerwise_casting
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import funcshard as fs
from tests.module.test_live import OPTIONS, Twins, adamw, every_level
from tests.support.device import DEVICE, assert_close, on_device
from tests.support.models import mlp, mse, regression

TOKENS = torch.arange(24).view(4, 6) % 16


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=2, **sizes, **options))


def next_token(model, tokens):
    return model(tokens, labels=tokens).loss


def trained(model, loss_fn, batch, **options):
    """Trains `model` on a state. Returns that, and a copy that plain PyTorch has trained."""
    plain = copy.deepcopy(model)
    optimizer = adamw(plain.parameters())
    state = fs.init(model, adamw(model.parameters()), **OPTIONS | options)
    step = fs.train_step(loss_fn)
    for _ in range(3):
        state, _ = step(state, fs.shard_batch(batch))
        optimizer.zero_grad()
        loss_fn(plain, batch).backward()
        optimizer.step()
    return state, plain


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("adapters", [False, True])
def test_one_rank_generates_with_and_saves_the_trained_model(shard, adapters, tmp_path):
    model = llama(tie_word_embeddings=True)
    if adapters:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"]))
    _, plain = trained(model, next_token, TOKENS, shard=shard)
    if fs.rank() == 0:
        options = {"max_new_tokens": 4, "do_sample": False}
        found = model.generate(input_ids=on_device(TOKENS[:1]), **options)
        assert found.tolist() == plain.generate(input_ids=TOKENS[:1], **options).tolist()
        model.save_pretrained(tmp_path)
    fs.barrier()
    if adapters:
        loaded = PeftModel.from_pretrained(llama(tie_word_embeddings=True), tmp_path)
    else:
        loaded = LlamaForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), plain.state_dict())
    if adapters:
        merged = model.merge_and_unload()
        assert_close(merged(on_device(TOKENS)).logits, plain.merge_and_unload()(TOKENS).logits)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stacked = nn.Parameter(torch.randn(2, 4, 4))

    def forward(self, x):
        return (x @ self.stacked).sum(0)


@pytest.mark.ranks(1, 2)
@every_level
def test_adapters_on_the_parameters_of_experts_train(shard):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=[], target_parameters=["1.stacked"])
    model, x = get_peft_model(nn.Sequential(nn.Linear(4, 4), Experts()), config), torch.randn(8, 4)
    _, plain = trained(model, lambda model, x: model(x).square().mean(), x, shard=shard)
    assert_close(model.state_dict(), plain.state_dict())
    assert_close(model(on_device(x)), plain(x))


def stored_in_fp8():
    model = mlp()
    apply_layerwise_casting(model[0].requires_grad_(False), torch.float8_e4m3fn, torch.float32)
    apply_layerwise_casting(model[2].requires_grad_(False), torch.float8_e4m3fn, torch.float32)
    return nn.Sequential(nn.Linear(*[model[0].in_features] * 2), *model)


def offloaded():
    model = mlp()
    cpu_offload(model[0].requires_grad_(False), torch.empty(0, device=DEVICE).device)
    return model


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("build", [stored_in_fp8, offloaded])
def test_frozen_layers_that_hooks_cast_or_bring_in_run_as_in_pytorch(build, shard):
    twins, batch = Twins(build, shard=shard), on_device(regression(12))
    for module in twins.plain:
        if not hasattr(module, "_hf_hook"):
            on_device(module)
    for _ in range(3):
        twins.state, metrics = twins.step(twins.state, fs.shard_batch(batch))
        twins.optimizers[1].zero_grad()
        (loss := mse(twins.plain, batch)).backward()
        twins.optimizers[1].step()
        assert metrics.loss == pytest.approx(loss.item(), rel=1e-5)
        assert_close(twins.model(batch["x"]), twins.plain(batch["x"]))
