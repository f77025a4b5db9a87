"""`weights=` and `fs.export` beside the libraries' own `from_pretrained` and `save_pretrained`."""

import copy
import json

import diffusers
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn

import funcshard as fs
from tests.support.architectures import TEXT, build, tokens
from tests.support.device import assert_close
from tests.support.saving import alone


def on_meta(kind, folder, **options):
    with torch.device("meta"):
        return kind._from_config(tf.AutoConfig.from_pretrained(folder), **options)


def assert_same(model, expected):
    assert_close(dict(model.state_dict()), dict(expected.state_dict()))


def files_of(folder):
    return {
        file.name: json.loads(file.read_text()) if file.suffix == ".json" else load_file(file)
        for file in folder.iterdir()
    }


def assert_saved_alike(state, stock, folder):
    fs.export(state, folder / "ours")
    if fs.rank() == 0:
        stock.save_pretrained(folder / "stock")
        ours, theirs = files_of(folder / "ours"), files_of(folder / "stock")
        assert_close(ours.pop("model.safetensors"), theirs.pop("model.safetensors"), rtol=0, atol=0)
        assert ours == theirs


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change({key: t.clone() for key, t in load_file(file).items()}), file)


@pytest.fixture
def saved(request, tmp_path):
    """A model's class and its folder, with the quirks of its files on the Hub."""
    name, folder = request.param, tmp_path / "hub"
    model = build(name).model
    if name == "whisper":
        model.generation_config = tf.GenerationConfig(max_length=7, lang_to_id={"<|en|>": 3})
    model.save_pretrained(folder)
    if name == "t5":
        rewrite(folder, lambda t: t | {"lm_head.weight": torch.randn_like(t["shared.weight"])})
    if name == "bert":
        rewrite(folder, lambda t: {k.replace("Norm.weight", "Norm.gamma"): t[k] for k in t})
    return type(model), folder


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "saved", ["t5", "whisper", "bert", "mixtral", "vit", "llava"], indirect=True
)
def test_a_folder_loads_and_is_saved_as_transformers_does_it(saved, tmp_path):
    kind, folder = saved
    model, stock = on_meta(kind, folder), kind.from_pretrained(folder)
    state = fs.init(model, shard="params", weights=folder)
    assert state.trainable.keys() | state.frozen.keys() == dict(stock.named_parameters()).keys()
    assert_same(model, stock)
    assert_saved_alike(state, stock, tmp_path)


@pytest.mark.parametrize("saved", ["t5"], indirect=True)
def test_a_head_that_is_stored_apart_trains_in_the_users_optimizer(saved):
    kind, folder = saved
    model, stock, ids = on_meta(kind, folder), kind.from_pretrained(folder), tokens()
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, stock))
    step = fs.train_step(lambda model, ids: model(ids, labels=ids).loss)
    step(fs.init(model, ours, weights=folder), ids)
    stock(ids, labels=ids).loss.backward()
    theirs.step()
    assert_same(model, stock)
    assert list(map(id, ours.param_groups[0]["params"])) == list(map(id, model.parameters()))


@pytest.mark.parametrize("saved", ["t5"], indirect=True)
def test_what_transformers_keeps_in_fp32_is_not_rounded(saved):
    kind, folder = saved
    fs.init(model := on_meta(kind, folder, dtype=torch.half), trainable=[], weights=folder)
    assert_same(model, kind.from_pretrained(folder, dtype=torch.half))


@pytest.mark.parametrize("saved", ["whisper"], indirect=True)
def test_the_users_generation_settings_stay_even_if_transformers_would_not_save_them(saved):
    kind, folder = saved
    model = on_meta(kind, folder)
    model.generation_config.temperature = 0.5  # Without `do_sample`.
    fs.export(fs.init(model, weights=folder), folder / "out")
    settings = tf.GenerationConfig.from_pretrained(folder / "out")
    assert (settings.temperature, settings.max_length) == (0.5, 7)


@pytest.mark.parametrize("saved", ["bert"], indirect=True)
def test_only_another_tasks_head_starts_fresh_by_itself(saved):
    kind, folder = saved
    fs.init(model := on_meta(tf.BertForSequenceClassification, folder), weights=folder)
    assert_same(model.bert.encoder, kind.from_pretrained(folder).bert.encoder)
    assert 0.01 < model.classifier.weight.std() < 0.03
    rewrite(folder, lambda t: {k.replace("transform.dense", "transform.fc"): t[k] for k in t})
    with pytest.raises(ValueError, match=r"lacks cls\.predictions\.transform\.dense"):
        fs.init(on_meta(kind, folder), weights=folder)


def test_a_subclass_writes_its_own_side_files(tmp_path):
    class Labelled(tf.LlamaModel):
        def save_pretrained(self, folder, **options):
            super().save_pretrained(folder, **options)
            with open(f"{folder}/labels.json", "w") as file:
                json.dump(["a"], file)

    model = Labelled(tf.LlamaConfig(**TEXT))
    assert_saved_alike(fs.init(copy.deepcopy(model)), model, tmp_path)
    assert (tmp_path / "ours/labels.json").exists()


@pytest.mark.parametrize("saved", ["whisper"], indirect=True)
def test_pefts_copy_of_a_tied_head_starts_from_that_head(saved):
    kind, folder = saved
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["proj_out"])
    with torch.device("meta"):
        model = peft.get_peft_model(on_meta(kind, folder), config)
    fs.init(model, weights=folder)
    expected = kind.from_pretrained(folder).proj_out.weight
    assert_close(model.proj_out.modules_to_save.default.weight, expected)


def test_any_kind_of_adapter_loads_and_only_into_the_active_one(tmp_path):
    def make(seed):
        base = build("llama").model
        torch.manual_seed(seed)
        model = peft.get_peft_model(base, config := peft.IA3Config(init_ia3_weights=False))
        model.add_adapter("other", copy.deepcopy(config))
        return model

    (trained := make(1)).save_pretrained(tmp_path)
    fs.init(model := make(2), weights=tmp_path)
    for name, value in model.named_parameters():
        expected = (make(2) if ".other" in name else trained).get_parameter(name)
        assert_close(value, expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.AdaLoraConfig(total_step=5, target_modules=["q_proj"]),
        peft.VeraConfig(r=2, target_modules=["q_proj"]),
        peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]),
    ],
    ids=["adalora", "vera", "tokens"],
)
def test_an_adapter_loads_over_its_base(config, tmp_path):
    (base := build("llama").model).save_pretrained(tmp_path / "base")
    other = peft.get_peft_model(type(base)(base.config), copy.deepcopy(config))
    trained = peft.get_peft_model(base, copy.deepcopy(config))
    for parameter in trained.parameters():
        parameter.data += parameter.requires_grad
    trained.save_pretrained(tmp_path / "adapter")
    fs.init(other, weights=[tmp_path / "base", tmp_path / "adapter"])
    assert_same(other, trained)


def unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        block_out_channels=[8],
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )


def denoised(model):
    x = torch.linspace(-1, 1, 64, device=model.device)
    return model(x.view(1, 4, 4, 4), 5, x.view(1, 8, 8)).sample.cpu()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapped", [False, True], ids=["add_adapter", "get_peft_model"])
def test_a_pipeline_and_peft_both_read_a_diffusers_lora(wrapped, tmp_path):
    def with_lora(alpha):
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["to_q", "to_v"])
        config.init_lora_weights, model = False, unet()
        return peft.get_peft_model(model, config) if wrapped else model.add_adapter(config) or model

    expected, file = denoised(model := with_lora(12)), "alone/pytorch_lora_weights.safetensors"
    state = fs.init(nn.ModuleDict({"denoiser": model}), shard="params")
    for path in ("folder", file):
        fs.export(state, tmp_path / path, module="denoiser")
    with alone():
        assert not torch.allclose(denoised(unet()), expected, atol=1e-3)
        assert_close(
            denoised(peft.PeftModel.from_pretrained(unet(), tmp_path / "folder")), expected
        )
        absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "scheduler", "safety_checker"])
        for path in ("folder", file):
            pipeline = diffusers.StableDiffusionPipeline(
                unet=unet(), **absent, feature_extractor=None, requires_safety_checker=False
            )
            pipeline.load_lora_weights(tmp_path / path)
            assert_close(denoised(pipeline.unet), expected)
    fs.init(with_lora(12), weights=tmp_path / "folder")
    with pytest.raises(ValueError, match="lora_alpha=12"):
        fs.init(nn.ModuleDict({"unet": with_lora(2)}), weights=tmp_path / file)


def test_diffusers_old_names_for_attention_load(tmp_path):
    model = build("unet").model
    tensors = {key.replace("to_q", "query"): t for key, t in model.state_dict().items()}
    save_file(tensors, tmp_path / "diffusion_pytorch_model.safetensors")
    with torch.device("meta"):
        blank = type(model).from_config(model.config)
    fs.init(blank, weights=tmp_path)
    assert_same(blank, model)
