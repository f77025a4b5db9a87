"""Models that are built on the meta device, and get their first values from `fs.init`."""

import diffusers
import pytest
import torch
import transformers as tf
from torch import nn

import funcshard as fs
from funcshard.module import initialise
from tests.support.architectures import TEXT
from tests.support.device import assert_close
from tests.support.models import mlp
from tests.support.plain import Plain, adamw_pair, assert_identical, snapshot
from tests.support.pool import run_on


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(7, 5), nn.LayerNorm(5), nn.Linear(5, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("waves", torch.arange(5.0).sin(), persistent=False)

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids) + self.waves))


class Resettable(Tied):
    def reset_parameters(self):
        self.waves = torch.arange(5.0).sin()


def first_values(seed):
    with torch.device("meta"):
        model = nn.Sequential(Resettable(), mlp())
    torch.manual_seed(fs.rank())
    return snapshot(fs.init(model, trainable="1.*", shard="params", seed=seed))


def test_values_depend_on_the_seed_and_not_on_the_world_size():
    alone = first_values(0)
    for ranks in (2, 3):
        for values in run_on(ranks, first_values, 0):
            assert_identical(values, alone)
    assert not torch.equal(first_values(1)["trainable"]["1.0.bias"], alone["trainable"]["1.0.bias"])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_a_tied_model_stays_tied_and_its_computed_buffer_is_right(transport):
    def loss(model, ids):
        return nn.functional.cross_entropy(model(ids), (ids + 1) % 7)

    with torch.device("meta"):
        model = Resettable()
    rule, optimizer = adamw_pair()
    state, ids = fs.init(model, rule, shard="params", transport=transport), torch.arange(6)
    assert not any(tensor.is_meta for tensor in (*model.parameters(), model.waves))
    plain = Plain(Tied(), optimizer)
    plain.model.load_state_dict(fs.gather(state.trainable), strict=False)
    for _ in range(2):
        state, _ = fs.train_step(loss)(state, fs.shard_batch(ids))
        plain.step(loss(plain.model, ids))
    plain.check(state, buffers=True)


@pytest.mark.ranks(1, 2)
def test_whatever_nothing_initialises_is_named():
    with torch.device("meta"):
        model = Tied()
        model.gain = nn.Parameter(torch.ones(3))
        model.register_buffer("mask", torch.ones(3, dtype=torch.bool))
        other = mlp()
        other[0].table = torch.ones(3)
    with pytest.raises(ValueError, match=r"gain, waves, mask\. .*reset_parameters"):
        fs.init(model, shard="params")
    with pytest.raises(ValueError, match=r"0\.table\. Register"):
        fs.init(other, shard="params")


@pytest.mark.parametrize("batch_bytes", [1, 1 << 30])
def test_a_transformer_is_initialised_as_its_constructor_does_it(batch_bytes, monkeypatch):
    monkeypatch.setattr(initialise, "_BATCH_BYTES", batch_bytes)
    sizes = {**TEXT, "hidden_size": 64, "intermediate_size": 64}
    for config in (tf.GPT2Config(**sizes), tf.LlamaConfig(**sizes)):
        real = tf.AutoModelForCausalLM.from_config(config)
        with torch.device("meta"):
            model = tf.AutoModelForCausalLM.from_config(config)
        state = fs.init(model)
        assert_identical(state.buffers, dict(real.named_buffers()))
        spreads = {name: leaf.square().mean().sqrt() for name, leaf in state.trainable.items()}
        expected = {name: p.square().mean().sqrt() for name, p in real.named_parameters()}
        assert_close(spreads, expected, rtol=0.1, atol=0)
        matrices = [leaf for leaf in state.trainable.values() if leaf.ndim == 2]
        assert len({leaf[0, 0].item() for leaf in matrices}) == len(matrices)


@pytest.mark.ranks(3)
def test_only_rank_zero_needs_real_weights():
    model = mlp() if fs.rank() == 0 else mlp().to("meta")
    state = fs.init(model, trainable="0.*", shard="params")
    assert_identical(fs.gather(state.trainable | state.frozen), dict(mlp().named_parameters()))


def test_an_initialiser_cannot_read_a_tensor_that_is_not_fresh():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")

        def reset_parameters(self):
            self.second.weight.zero_().add_(self.first.weight)

    with pytest.raises(ValueError, match=r"one of second\.weight"):
        fs.init(Twins())


def controlnet():
    blocks = {"down_block_types": ["DownBlock2D"], "block_out_channels": [8], "layers_per_block": 1}
    sizes = {"norm_num_groups": 2, "cross_attention_dim": 8, "attention_head_dim": 2}
    return diffusers.ControlNetModel(**blocks, **sizes, conditioning_embedding_out_channels=[4])


@pytest.mark.parametrize("budget", [20_000, 1 << 30])
def test_a_diffusers_model_gets_what_its_constructor_gives(budget, monkeypatch):
    def zeros(tensors):
        return {name for name, tensor in tensors if not tensor.any()}

    monkeypatch.setattr(initialise, "_REBUILD_BYTES", budget)
    with torch.device("meta"):
        model, edited = (nn.ModuleDict({"net": controlnet()}) for _ in range(2))
    fs.init(model)
    assert zeros(model.net.named_parameters()) == zeros(controlnet().named_parameters())
    assert not model.net.controlnet_mid_block.weight.any()
    nn.init.zeros_(edited.net.conv_in.weight)
    with pytest.raises(ValueError, match=r"initialise net\.conv_in\.weight, which"):
        fs.init(edited)


def test_a_diffusers_model_gets_the_buffers_that_its_files_lack(tmp_path):
    def make():
        return diffusers.DiTTransformer2DModel(2, 4, num_layers=1, sample_size=4)

    (saved := make()).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = make()
    assert_identical(fs.init(model, weights=tmp_path).buffers, dict(saved.named_buffers()))


def zeroed(layer):
    for parameter in layer.parameters():
        parameter.data.zero_()
    return layer


class ByFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = zeroed(nn.Linear(2, 2))


class ByInit(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        nn.init.zeros_(self.weight)


class Repeats(ByFunction):
    def reset_parameters(self):
        zeroed(self.out)


def afterwards():
    model = mlp()
    nn.init.zeros_(model[4].weight)
    return model


@pytest.mark.parametrize("make", [ByFunction, ByInit, afterwards])
def test_an_initialisation_that_was_lost_on_meta_is_refused(make):
    with torch.device("meta"):
        model, mended = make(), Repeats()
    with pytest.raises(ValueError, match=r"initialise \S*weight.*reset_parameters"):
        fs.init(model)
    assert not fs.init(mended).trainable["out.weight"].any()
