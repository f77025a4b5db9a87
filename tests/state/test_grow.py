"""Adding tokens to a model that no rank loads whole."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import funcshard as fs
from funcshard.weights import grown
from tests.support.device import assert_close
from tests.support.plain import Plain, assert_identical, sgd_pair
from tests.support.quantised import loss_fn, save_base


class Tied(nn.Module):
    def __init__(self, tokens, width=4):
        super().__init__()
        self.embed, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        self.head.weight = self.embed.weight


def saved(folder, tokens=32):
    torch.manual_seed(0)
    tensors = {name: p.detach() for name, p in Tied(tokens).named_parameters()}
    save_file(tensors, file := folder / f"{fs.rank()}.safetensors")
    return tensors, file


def on_meta(*sizes):
    with torch.device("meta"):
        return Tied(*sizes)


def with_means(tensor, rows):
    new = tensor.double().mean(0).to(tensor).expand(rows - len(tensor), *tensor.shape[1:])
    return torch.cat([tensor, new])


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize(("old", "new"), [(32, 35), (2, 10), (32, 32)])
def test_new_rows_are_the_mean_of_the_stored_ones(tmp_path, shard, old, new):
    tensors, file = saved(tmp_path, old)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grown, "_CHUNK", 20)
        state = fs.init(on_meta(new), weights=file, grow="head.*", trainable="*.bias", shard=shard)
    expected = {name: with_means(tensor, new) for name, tensor in tensors.items()}
    assert_identical(fs.gather(state.trainable | state.frozen), expected)


@pytest.mark.parametrize(
    ("sizes", "grow", "message"),
    [
        ((35,), None, r"\(35, 4\) but stored as \(32, 4\).*grow=\['embed.weight', 'head.bias'\]"),
        ((35,), "embed.*", r"model: head.bias is \(35,\).*grow=\['embed.weight', 'head.bias'\]"),
        ((35, 5), "*", r"\(35, 5\) but stored as \(32, 4\)\.$"),
        ((30,), "*", r"\(30,\) but stored as \(32,\)\.$"),
        ((35,), "embedding.*", "matches no parameter"),
    ],
)
def test_any_other_difference_is_refused(tmp_path, sizes, grow, message):
    with pytest.raises(ValueError, match=message):
        fs.init(on_meta(*sizes), weights=saved(tmp_path)[1], grow=grow)


def test_grow_needs_weights():
    with pytest.raises(ValueError, match="needs `weights`"):
        fs.init(Tied(35), grow="*")


@pytest.fixture
def base(tmp_path, request):
    return save_base(tmp_path / "base", tie_word_embeddings=request.param, num_hidden_layers=1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("base", [True, False], ids=["tied", "untied"], indirect=True)
def test_the_recipe_trains_like_a_resized_model_and_exports(base, tmp_path):
    config = AutoConfig.from_pretrained(base, vocab_size=35)
    lora = LoraConfig(r=2, modules_to_save=["embed_tokens", "lm_head"])
    lora.ensure_weight_tying = config.tie_word_embeddings
    with torch.device("meta"):
        model = get_peft_model(AutoModelForCausalLM.from_config(config), lora)
    rule, optimizer = sgd_pair()
    state = fs.init(model, rule, shard="params", weights=base, grow=["*embed_tokens*", "*lm_head*"])

    def resized():
        model = AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(35, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data = with_means(layer.weight.data[:32], 35)
        return model

    plain = Plain(get_peft_model(resized(), lora), optimizer)
    drawn = {name: leaf for name, leaf in state.trainable.items() if "lora_" in name}
    plain.model.load_state_dict(fs.gather(drawn), strict=False)
    ids = torch.arange(5, 35).view(6, 5)
    state, _ = fs.train_step(loss_fn)(state, fs.shard_batch(ids))
    plain.step(loss_fn(plain.model, ids))
    plain.check(state)
    fs.export(state, tmp_path / "adapter")
    exported = PeftModel.from_pretrained(resized(), tmp_path / "adapter")
    assert_close(exported(ids).logits, plain.model(ids).logits)
