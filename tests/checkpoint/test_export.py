"""Exported weights give the same outputs in the library that the model came from."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
from diffusers import UNet2DModel
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM, GPT2Config, MixtralConfig

import funcshard as fs
from benchmarks import resident
from tests.support.device import assert_close, on_device
from tests.support.models import mlp, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, snapshot
from tests.support.saving import (
    Mixed,
    after_each_file_operation,
    alone,
    build,
    contents,
    full_disk,
    train,
)

TOKENS = torch.arange(24).view(4, 6) % 11
SIZES = {"vocab_size": 11, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}


def gpt2():
    torch.manual_seed(0)
    config = GPT2Config(**SIZES, n_embd=16, n_layer=2, n_head=2, n_positions=8)
    return AutoModelForCausalLM.from_config(config).eval()


def mixtral():
    """Its experts have other names and shapes in the files that transformers writes."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}
    return AutoModelForCausalLM.from_config(MixtralConfig(**SIZES, **sizes, **heads)).eval()


def logits(model):
    return model(input_ids=TOKENS.to(model.device)).logits


def trained(model, outputs, **options):
    """The state and plain PyTorch's model, after two steps on all ranks' same batch."""
    rule, make_optimizer = adamw_pair()
    untrained = outputs(model).detach()
    plain, state = Plain(model, make_optimizer), fs.init(model, rule, **options)
    step = fs.train_step(lambda model, _: outputs(model).square().mean(), autodiff="autograd")
    for _ in range(2):
        state, _ = step(state, torch.ones(1))
        plain.step(outputs(plain.model).square().mean())
    assert not torch.allclose(untrained, outputs(plain.model), atol=1e-3)
    return state, plain.model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [gpt2, mixtral])
def test_transformers_reads_it_whole_or_split(make, tmp_path):
    state, expected = trained(make(), logits, shard="params")
    for limit in (10**9, 4000):
        fs.export(state, tmp_path, max_file_size=limit)
        model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        assert_close(logits(model), logits(expected), rtol=1e-4, atol=1e-4)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 4 * model.num_parameters()  # A tie is written once.
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (make is gpt2)

    fs.export(state, tmp_path, dtype=torch.bfloat16)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16


def test_trained_fp32_weights_of_a_bf16_model_are_not_rounded_on_loading(tmp_path):
    state = fs.init(gpt2().bfloat16(), trainable="*.ln_f.*")
    state.trainable["transformer.ln_f.bias"].fill_(1 / 3)
    fs.export(state, tmp_path)
    bias = AutoModelForCausalLM.from_pretrained(tmp_path).transformer.ln_f.bias
    assert_identical(bias, torch.full((16,), 1 / 3))


@pytest.mark.ranks(2)
def test_diffusers_reads_a_submodule_whole_or_split(tmp_path):
    def sample(unet):
        return unet(torch.linspace(-1, 1, 48, device=unet.device).view(1, 3, 4, 4), 5).sample

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(**blocks, block_out_channels=[8], norm_num_groups=2, layers_per_block=1)
    model = nn.ModuleDict({"text": nn.Linear(2, 2), "unet": unet})
    state, expected = trained(model, lambda model: sample(model.unet))
    for limit in (10**9, 10_000):
        fs.export(state, tmp_path, module="unet", max_file_size=limit)
        loaded = UNet2DModel.from_pretrained(tmp_path)
        assert_close(sample(loaded), sample(expected.unet), rtol=1e-4, atol=1e-4)
    assert (tmp_path / "diffusion_pytorch_model.safetensors.index.json").exists()


def lora(**options):
    return LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **options)


def injected():
    model = gpt2()
    model.add_adapter(lora())
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "make",
    [
        lambda: get_peft_model(gpt2(), lora(task_type="CAUSAL_LM")),
        lambda: get_peft_model(gpt2(), lora(use_dora=True, modules_to_save=["ln_f"]), "mine"),
        injected,
    ],
    ids=["lora", "dora with a whole module", "add_adapter"],
)
def test_peft_reads_adapters_from_fully_sharded_weights(make, tmp_path):
    state, expected = trained(make().eval(), logits, shard="params")
    fs.export(state, tmp_path, max_file_size=100)
    assert sorted(os.listdir(tmp_path)) == ["adapter_config.json", "adapter_model.safetensors"]
    shapes = [tensor.shape for tensor in load_file(tmp_path / "adapter_model.safetensors").values()]
    assert sorted(shapes) == sorted(leaf.shape for leaf in state.trainable.values())
    loaded = PeftModel.from_pretrained(gpt2(), tmp_path)
    assert_close(logits(loaded), logits(expected), rtol=1e-4, atol=1e-4)


def test_what_an_adapter_file_cannot_hold_is_not_dropped_in_silence(tmp_path):
    state = fs.init(get_peft_model(gpt2(), lora()), trainable=["*lora_*", "*.ln_f.bias"])
    with pytest.raises(ValueError, match=r"no part of the adapter.*ln_f\.bias"):
        fs.export(state, tmp_path)
    prompted = get_peft_model(
        gpt2(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match=r"computes a learned prompt .*fs\.to_module"):
        fs.export(fs.init(prompted), tmp_path)
    assert not os.listdir(tmp_path)
    fs.export(state, tmp_path, only="*")
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == 4


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("options", [{"shard": "params"}, {"offload": True, "precision": "bf16"}])
def test_a_file_holds_the_state_dict_with_live_or_averaged_weights(options, tmp_path):
    state, file = train(build(**options), 3), tmp_path / "new" / "mes poids.safetensors"
    for weights, tree in [("params", state.trainable), ("ema", state.ema)]:
        fs.export(state, file, weights=weights, max_file_size=10)
        expected = fs.gather(tree | state.frozen | state.buffers)
        expected["twin.weight"] = expected["inner.weight"]
        assert_identical(load_file(file), {key: expected[key] for key in Mixed().state_dict()})

    fs.export(state, file, weights="ema", only=["norm.*", "codes"], dtype=torch.float16)
    chosen = {key: t for key, t in expected.items() if key.startswith(("norm.", "codes"))}
    halves = {key: t.half() if t.is_floating_point() else t for key, t in chosen.items()}
    assert_identical(load_file(file), halves)
    assert os.listdir(file.parent) == [file.name]


def test_tensors_that_a_module_adds_are_kept_unless_they_cannot_be_followed(tmp_path):
    def hooked(extra):
        model = nn.Linear(2, 2)
        model.weight.scales = torch.arange(2.0)
        model.register_state_dict_post_hook(lambda m, tree, *_: tree.update(extra=extra(m.weight)))
        return fs.init(model)

    fs.export(hooked(lambda weight: weight.scales), tmp_path)
    assert load_file(tmp_path / "model.safetensors")["extra"].tolist() == [0, 1]
    fs.export(hooked(lambda weight: torch.cat([weight.T, weight]) * 2), tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert_identical(stored["extra"], torch.cat([stored["weight"].T, stored["weight"]]) * 2)
    for extra in (lambda w: w.clone().mul_(2), lambda w: w.cpu(), lambda w: w * w.max().item()):
        with pytest.raises(ValueError, match=r"it is saved.*fs\.to_module"):
            fs.export(hooked(extra), tmp_path)
    with pytest.raises(ValueError, match=r"cannot hold extra.*only='\*'"):
        fs.export(hooked(lambda _: object()), tmp_path)
    fs.export(hooked(lambda _: object()), tmp_path / "rest", only="*")


def test_a_part_does_not_replace_a_whole_model(tmp_path):
    state = fs.init(gpt2())
    for limit in (10**9, 4000):
        fs.export(state, tmp_path, max_file_size=limit)
        before = contents(tmp_path)
        for path in (tmp_path, tmp_path / "model.safetensors"):
            for options in ({"only": "*ln_f*"}, {"module": "transformer.h"}):
                with pytest.raises(FileExistsError, match="would replace and does not hold"):
                    fs.export(state, path, **options)
        with pytest.raises(FileExistsError, match="would replace"):
            fs.export(fs.init(mlp()), tmp_path)  # The config would be left with other weights.
        assert contents(tmp_path) == before
    for _ in range(2):
        fs.export(state, tmp_path / "part", only="*ln_f*")


def test_an_export_is_as_private_as_the_files_that_it_replaces(tmp_path):
    def modes():
        return {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}

    fs.export(state := fs.init(gpt2()), tmp_path)
    (tmp_path / "model.safetensors").chmod(0o600)
    (tmp_path / "config.json").chmod(0o664)
    before = modes()
    for limit in (10**9, 4000, 10**9):
        fs.export(state, tmp_path, max_file_size=limit)
        assert modes() == {name: before.get(name, 0o600) for name in modes()}


def test_wrappers_leave_no_trace_in_the_names_and_init_reads_the_result(tmp_path):
    model = mlp()
    model[0] = checkpoint_wrapper(model[0])
    fs.export(fs.init(torch.compile(model, backend="eager")), tmp_path, max_file_size=300)
    assert_identical(fs.init(mlp(1), weights=tmp_path).trainable, mlp().state_dict())


@pytest.mark.parametrize("adapter", [False, True])
def test_libraries_read_a_model_with_wrapped_parts(adapter, tmp_path):
    options = lora(init_lora_weights=False, modules_to_save=["ln_2"])
    model = get_peft_model(gpt2(), options).eval() if adapter else gpt2()
    expected, body = logits(model), model.transformer
    body.h[0], body.h[1] = torch.compile(body.h[0], backend="eager"), nn.DataParallel(body.h[1])
    body.wte = checkpoint_wrapper(body.wte)
    fs.export(fs.init(nn.DataParallel(model)), tmp_path)
    if adapter:
        loaded = PeftModel.from_pretrained(gpt2(), tmp_path)
    else:
        loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
    assert_close(logits(loaded), expected)
    fs.init(nn.DataParallel(model), weights=tmp_path)


@pytest.mark.parametrize("limits", [(300, 300), (300, 10**6), (10**6, 300), (100, 300)], ids=str)
def test_an_export_over_another_is_never_a_mix_and_keeps_other_files(limits, tmp_path):
    others = ["tokenizer.json", "model-final.safetensors", "other-00001-of-00002.safetensors"]
    folder, states, seen = tmp_path / "both", [fs.init(mlp(0)), fs.init(mlp(1))], set()
    fs.export(states[0], folder, max_file_size=limits[0])
    for name in others:
        (folder / name).write_text(name)

    def read(_):
        for start in ("model.safetensors", "model.safetensors.index.json"):
            if (folder / start).exists():
                found = fs.init(mlp(2), weights=folder / start).trainable
                which = int(torch.equal(found["0.bias"], states[1].trainable["0.bias"]))
                assert_identical(found, states[which].trainable)
                seen.add(which)

    with after_each_file_operation(read):
        fs.export(states[1], folder, max_file_size=limits[1])
    assert seen == {0, 1}
    fs.export(states[1], tmp_path / "clean", max_file_size=limits[1])
    assert contents(folder) == contents(tmp_path / "clean") | {n: n.encode() for n in others}


@pytest.mark.ranks(2)
def test_a_failed_export_raises_on_all_ranks_and_keeps_the_earlier_one(tmp_path):
    state = build(width=100)
    fs.export(state, tmp_path)
    before = contents(tmp_path)
    with full_disk(20_000), pytest.raises(OSError, match="File too large"):
        fs.export(state := train(state, 1), tmp_path)
    for options, message in [
        ({"only": "haed.*"}, "Close names: head"),
        ({"only": "history"}, "nothing to export"),
        ({"weights": "best"}, "weights='best' is unknown"),
        ({"dtype": "bf16"}, "dtype must be one of"),
        ({"max_file_size": "5GB"}, "max_file_size must be an integer"),
    ]:
        with pytest.raises(ValueError, match=message):
            fs.export(state, tmp_path, **options)
    with alone():
        assert contents(tmp_path) == before and train(state, 1).step == 2


def test_an_export_needs_far_less_memory_than_the_model(tmp_path):
    """On new ranks, since the holes that earlier tests left in a heap would count as growth."""

    def growth():
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(40)))
        state = fs.init(model, trainable=[], shard="params", transport="collective")
        before = resident.reset_peak()
        fs.export(state, tmp_path, max_file_size=48 << 20)
        return resident.peak() - before

    with mock.patch.dict(os.environ, resident.LIVE_ONLY):
        assert max(fs.launch(growth, nprocs=2)) < 48 << 20
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) > 160 << 20
    shutil.rmtree(tmp_path)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("weights", ["params", "ema"])
def test_to_module_gives_the_outputs_of_bind_and_keeps_ties(weights, device):
    torch.manual_seed(0)
    model, x = Mixed(), regression()["x"]
    state = train(fs.init(model, ema=fs.EMA(0.5), shard="params"), 2)
    own = model.head.weight
    model.to(device)
    with fs.bind(state, weights=weights):
        expected = model(on_device(x))
    assert fs.to_module(state, weights=weights) is model
    assert model.twin.weight is model.inner.weight and model.head.weight is own
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    assert model.head.weight.requires_grad and not model.base.weight.requires_grad
    assert (model.calls, model.history.tolist()) == (2, [1, 2])
    state.trainable["head.weight"].zero_()  # The module holds copies.
    assert own.is_cpu  # Where the module came from.
    assert_identical(on_device(model).eval()(on_device(x)), expected)


def test_to_module_spares_the_frozen_weights_of_another_state():
    model = mlp()
    teacher = fs.init(model, trainable=[])
    student = fs.init(model, trainable="4.*", precision=fs.Precision(torch.half, frozen=torch.half))

    student.trainable["4.bias"].fill_(7)
    fs.to_module(student)
    assert_identical(
        dict(model.state_dict()),
        {n: t.float() for n, t in (student.frozen | student.trainable).items()},
    )
    assert_identical(teacher.frozen, mlp().state_dict())


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
def test_nothing_that_is_done_to_the_module_of_to_module_reaches_a_state(shard):
    model = Mixed()
    teacher, state = fs.init(model, trainable=[]), train(fs.init(model, shard=shard), 1)
    before = snapshot(teacher), snapshot(state)
    fs.to_module(state)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.zero_()
    assert_identical((snapshot(teacher), snapshot(state)), before)


def test_merging_an_adapter_leaves_the_state_and_its_checkpoint_alone(tmp_path):
    def ones():
        config = LoraConfig(r=1, lora_alpha=1, target_modules=["0"])
        model = get_peft_model(nn.Sequential(nn.Linear(1, 1, bias=False)), config)
        for param in model.parameters():
            param.data.fill_(1)
        return fs.init(model)

    state = ones()
    assert fs.to_module(state).merge_and_unload()[0].weight.item() == 2
    fs.save(state, tmp_path)
    assert_identical(snapshot(fs.load(tmp_path, like=ones())), snapshot(ones()))
    with pytest.raises(ValueError, match=r"no longer has .*lora_A"):
        fs.export(state, tmp_path / "whole.safetensors")


def with_lora(**options):
    settings = {"target_modules": ["c_attn", "c_fc"], "lora_alpha": 32, "fan_in_fan_out": True}
    return get_peft_model(gpt2(), LoraConfig(**settings | options))


def test_an_adapter_and_a_whole_model_do_not_share_a_folder(tmp_path):
    states = {"adapter": fs.init(with_lora()), "whole": fs.init(gpt2())}
    for first, second in (("adapter", "whole"), ("whole", "adapter")):
        fs.export(states[first], tmp_path / first)
        with pytest.raises(FileExistsError, match="another folder"):
            fs.export(states[second], tmp_path / first)
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        fs.export(states["whole"], tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target_modules": ["c_attn"]}, "no place for.*c_fc"), ({"lora_alpha": 8}, "lora_alpha=32")],
)
def test_an_adapter_does_not_load_into_other_settings(options, message, tmp_path):
    fs.export(fs.init(with_lora()), tmp_path)
    fs.init(with_lora(), weights=tmp_path)
    with pytest.raises(ValueError, match=message):
        fs.init(with_lora(**options), weights=tmp_path)


def test_blocks_that_the_model_lacks_are_reported(tmp_path, caplog):
    fs.export(fs.init(mlp()), tmp_path)
    fs.init(mlp()[:3], weights=tmp_path)
    assert "blocks of `weights`: 4" in caplog.text
