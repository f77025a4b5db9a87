"""QLoRA, against plain PyTorch with the real bitsandbytes, torchao and peft."""

import gc
import json
import weakref

import bitsandbytes as bnb
import pytest
import torch
from peft import PeftModel, prepare_model_for_kbit_training
from safetensors.torch import load_file, save_file
from torch import nn
from torchao import quantization as ao
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.quantizers import AutoHfQuantizer

import funcshard as fs
from funcshard.module import quantised
from funcshard.state.move import move
from funcshard.state.state import storage_of
from tests.support.budgets import with_host
from tests.support.device import DEVICE, ON_GPU, assert_close, on_device
from tests.support.plain import Plain, assert_identical, sgd_pair
from tests.support.pool import run_on
from tests.support.quantised import FORMATS, load, loss_fn, save_base, tokens, with_adapters

PARAMS = {"shard": "params", "transport": "collective"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), attention_bias=True)


def reference(model, steps=2, autocast=False):
    plain = Plain(model, sgd_pair(0.5)[1], copied=False)
    for number in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = loss_fn(model, on_device(tokens(number)))
        plain.step(loss)
    return plain


def train(state, steps=2, **options):
    step = fs.train_step(loss_fn, **options)
    while state.step < steps:
        state, _ = step(state, fs.shard_batch(tokens(state.step)))
    return state


def init(model, **options):
    return fs.init(model, sgd_pair(0.5)[0], **options)


def check(state, plain, atol=1e-6):
    assert_close(fs.gather(state.trainable), plain.params, rtol=0, atol=atol)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("nf4", {"shard": "params", "remat": True}),
        ("nested", {"shard": "grads"}),
        ("int8", {"shard": "grads", "remat": True}),
        ("int8", PARAMS),
        ("torchao int8", {"shard": "grads"}),
        ("torchao groups", PARAMS | {"remat": True}),
        ("torchao nf4", {"shard": "params"}),
    ],
    ids=str,
)
def test_adapters_train_as_in_plain_pytorch(base, kind, options):
    state = init(model := with_adapters(load(base, kind)), **options)
    if kind != "torchao nf4":  # Those cannot move to the meta device.
        move_to_meta(model)
    plain = reference(with_adapters(load(base, kind)))
    check(state := train(state, microbatches=2), plain)
    # int8 has another kernel for eval mode, which picks outliers from the rows that it is given.
    expected = loss_fn(plain.model.train(kind != "int8"), on_device(tokens(9))).item()
    assert fs.eval_step(loss_fn)(state, tokens(9)).loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.ranks(2)
def test_dora_with_the_checkpointing_that_peft_prepares(base):
    def make():
        return with_adapters(prepare_model_for_kbit_training(load(base, "nested")), use_dora=True)

    check(train(init(make(), **PARAMS)), reference(make()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["bf16 storage", "torchao int8"])
def test_precision_leaves_packed_values_and_scales_alone(base, kind):
    precision = fs.Precision(torch.bfloat16, frozen=torch.float16)
    state = init(with_adapters(load(base, kind)), precision=precision, **PARAMS)
    exact = init(with_adapters(load(base, kind)), precision="bf16")
    parts = [name for name in state.frozen if "_proj" in name and "bias" not in name]
    found, expected = (fs.gather({n: s.frozen[n] for n in parts}) for s in (state, exact))
    assert [n for n in parts if found[n].dtype != expected[n].dtype] == []
    assert all(
        torch.equal(found[n].view(torch.uint8), expected[n].view(torch.uint8)) for n in parts
    )
    check(train(exact), reference(with_adapters(load(base, kind)), autocast=True), atol=5e-3)


def move_to_meta(model):
    """bitsandbytes' parameters only move one by one."""
    for layer in model.modules():
        if type(layer).__module__ == "bitsandbytes.nn.modules":
            layer.weight = layer.weight.to("meta")
    model.to("meta")


def first_half(base, kind, folder, frozen):
    state = train(init(with_adapters(load(base, kind)), **PARAMS), 1)
    fs.save(state, folder, frozen=frozen)


def second_half(base, kind, folder, only):
    like = init(with_adapters(load(base, kind)), shard="params")
    fs.export(train(fs.load(folder, like=like)), folder / "adapter", only=only)


@pytest.mark.parametrize(("kind", "ranks"), [("nested", 3), ("int8", 1), ("torchao int8", 1)])
def test_a_run_resumes_at_another_world_size_and_exports_its_adapter(base, kind, ranks, tmp_path):
    whole = kind != "int8"
    run_on(2, first_half, base, kind, tmp_path, whole)
    # A checkpoint that has the packed values has their scales too, so another base will do.
    other = save_base(tmp_path / "other", seed=5, attention_bias=True)
    run_on(ranks, second_half, other if whole else base, kind, tmp_path, "*" if whole else None)
    plain = reference(with_adapters(load(base, kind)))
    exported = PeftModel.from_pretrained(load(base, kind), tmp_path / "adapter").train()
    ids = on_device(tokens(9))
    assert_close(exported(ids).logits, plain.model(ids).logits)


def test_a_checkpoint_of_another_base_or_format_is_refused(base, tmp_path, caplog):
    state = init(with_adapters(load(base, "nf4")))
    fs.save(state, tmp_path, frozen=False)
    assert "_save_to_state_dict" not in caplog.text
    with pytest.raises(ValueError, match=r"another model.*fp4_map"):
        fs.load(tmp_path, like=init(with_adapters(load(base, "fp4"))))
    state.frozen[next(name for name in state.frozen if name.endswith("absmax"))].mul_(2)
    with pytest.raises(ValueError, match=r"not the same.*absmax"):
        fs.load(tmp_path, like=state)


def test_a_checkpoint_from_before_scales_were_leaves_opens(base, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(quantised, "_BITSANDBYTES", {})
        fs.save(train(init(with_adapters(load(base, "nested"))), 1), tmp_path)
    assert "absmax" not in (tmp_path / "funcshard.json").read_text()
    state = fs.load(tmp_path, like=init(with_adapters(load(base, "nested"))))
    check(train(state), reference(with_adapters(load(base, "nested"))))


def on_meta(folder):
    """The recipe of docs/finetuning.md."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        quantizer = AutoHfQuantizer.from_config(config.quantization_config)
        quantizer.preprocess_model(model, device_map=None)
        return with_adapters(model, init_lora_weights=True)


def export_base(base, kind, folder):
    state = fs.init(load(base, kind).requires_grad_(False), **PARAMS)
    fs.export(state, folder / "half.safetensors", dtype=torch.float16)
    fs.export(state, folder / "whole")


def train_from_files(base, kind, folder):
    state = init(on_meta(folder), weights=folder, **PARAMS)
    model = with_adapters(load(base, kind))
    model.load_state_dict(fs.gather(state.trainable), strict=False)
    check(state := train(state), plain := reference(model))
    close = {"rtol": 0, "atol": 0.02} if ON_GPU else {}  # The module comes back on the CPU.
    expected = plain.model(on_device(tokens(9))).logits
    assert_close(fs.to_module(state)(tokens(9)).logits, expected, **close)


@pytest.mark.parametrize("kind", ["nested", "int8"])
def test_a_quantised_model_is_exported_and_then_loaded_by_slices(base, kind, tmp_path):
    run_on(2, export_base, base, kind, tmp_path)
    expected = load(base, kind).state_dict()
    assert_identical(load_file(tmp_path / "whole/model.safetensors"), dict(expected))
    half = load_file(tmp_path / "half.safetensors")
    parts = [key for key in expected if "_proj" in key and "bias" not in key]
    assert_identical([half[key] for key in parts], [expected[key] for key in parts])
    run_on(2, train_from_files, base, kind, tmp_path / "whole")


def test_files_in_another_format_are_refused(base, tmp_path):
    load(base, "nested").save_pretrained(tmp_path)
    for kind, weights, message in [
        ("nested", base, r"is quantised in the model.*absmax"),
        ("torchao int8", base, r"is quantised in the model.*_weight_qdata"),
        ("fp4", tmp_path, "bitsandbytes__fp4"),
        ("nf4", tmp_path, "double quantisation"),
    ]:
        with pytest.raises(ValueError, match=message):
            fs.init(load(base, kind), weights=weights)
    with pytest.raises(ValueError, match="quantised weights are on the meta device"):
        fs.init(on_meta(tmp_path))
    tensors = load_file(file := tmp_path / "model.safetensors")
    text = torch.tensor(list(json.dumps([]).encode()), dtype=torch.uint8)
    save_file({k: text.clone() if "quant_state" in k else t for k, t in tensors.items()}, file)
    with pytest.raises(ValueError, match="is damaged"):
        fs.init(on_meta(tmp_path), weights=tmp_path)


WIDTH = 256


def stack(kind, depth):
    """Only the first layer trains, so backward passes through all the others."""
    torch.manual_seed(0)
    layer = {
        "nf4": lambda: bnb.nn.Linear4bit(WIDTH, WIDTH, False, quant_type="nf4"),
        "int8": lambda: bnb.nn.Linear8bitLt(WIDTH, WIDTH, False, has_fp16_weights=False),
    }.get(kind, lambda: nn.Linear(WIDTH, WIDTH, False))
    layers = nn.Sequential(*(layer() for _ in range(depth))).to(torch.get_default_device())
    if kind == "torchao":
        ao.quantize_(layers, FORMATS["torchao groups"]().quant_type)
    return nn.Sequential(nn.Linear(1, WIDTH), *layers)


def total(model, x):
    return model(x).sum()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kind", "most"), [("nf4", 0.56), ("int8", 1.03), ("torchao", 1.2)])
def test_a_rank_holds_its_share_of_the_packed_bytes_even_in_a_step(kind, most):
    def peak(depth):
        state = fs.init(stack(kind, depth), bucket_size=1024, **PARAMS)
        return fs.profile(fs.train_step(total), state, torch.ones(1, 1)).peak_memory

    planned = fs.plan(stack(kind, 4), world_size=2)
    assert planned.frozen == 4 * WIDTH**2
    assert planned.levels["params"].parts["frozen"] / planned.frozen < most / 2
    # The allowance is for activations. A weight that stayed gathered would cost at least 0.5.
    assert (peak(12) - peak(8)) / planned.frozen < most / 2 + 0.1


@pytest.mark.ranks(2)
def test_only_rank_0_needs_the_weights_and_autocast_reaches_the_librarys_kernel():
    def make():
        torch.manual_seed(0)
        layer = bnb.nn.Linear4bit(64, 64, False, torch.float32)
        layer.weight.data = layer.weight.data.to(torch.float32 if fs.rank() else torch.bfloat16)
        return layer

    with torch.device("meta" if fs.rank() else "cpu"):
        state = fs.init(make().to(torch.get_default_device()), **PARAMS)
    with fs.bind(state) as bound, torch.autocast(DEVICE, torch.bfloat16):
        assert bound.weight.quant_state.dtype == torch.bfloat16
        x, weight = (
            torch.randn(3, 64, device=DEVICE),
            bnb.functional.dequantize_4bit(bound.weight, bound.quant_state),
        )
        assert_identical(bound(x), nn.functional.linear(x, weight).float())


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_plan_of_layers_on_the_meta_device_is_that_of_the_real_ones(kind):
    with torch.device("meta"):
        model = stack(kind, 2)
    assert fs.plan(model, world_size=3) == fs.plan(stack(kind, 2), world_size=3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])
def test_nothing_keeps_the_modules_own_copy_alive(kind):
    model = stack(kind, 1)
    holders = [model[1].weight, getattr(model[1].weight, "quant_state", model[1])]
    tensors = [t for holder in holders for t in vars(holder).values() if type(t) is torch.Tensor]
    tensors += [] if kind == "torchao" else [model[1].weight]
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in tensors if tensor.numel() > 1]
    del holders, tensors
    state, _ = fs.train_step(total)(fs.init(model, **PARAMS), torch.ones(1, 1))
    gc.collect()
    held = {leaf.untyped_storage() for leaf in state.frozen.values() if type(leaf) is torch.Tensor}
    assert [ref().nbytes() for ref in memory if ref() is not None and ref() not in held] == []


def test_a_captured_step_replays_unless_it_looks_for_outliers(base):
    plain = reference(with_adapters(load(base, "nested")), 3)
    check(train(init(with_adapters(load(base, "nested"))), 3, capture=True), plain)
    with pytest.raises(ValueError, match=r"cannot be captured.*llm_int8_threshold=0"):
        train(init(with_adapters(load(base, "int8"))), capture=True)


@pytest.mark.parametrize("kind", ["nf4", "torchao"])
def test_a_quantised_weight_cannot_train(kind):
    with pytest.raises(ValueError, match=r"Quantised weights.*1\.weight\. Train an adapter"):
        fs.init(stack(kind, 1), trainable="*")
    with pytest.raises(ValueError, match="Quantised weights"):
        fs.set_trainable(fs.init(stack(kind, 1)), "1.*")


def test_what_cannot_work_says_what_to_do(tmp_path):
    with pytest.raises(ValueError, match=r"not quantised yet.*model\.to"):
        fs.init(bnb.nn.Linear4bit(64, 64))
    with pytest.raises(ValueError, match="has_fp16_weights=False"):
        fs.init(bnb.nn.Linear8bitLt(64, 64))
    with pytest.raises(ValueError, match="Quantised weights"):
        fs.init(stack("torchao", 1).requires_grad_())
    with pytest.raises(ValueError, match=r"compile=False, or shard='grads'"):
        fs.train_step(total, compile=True)(fs.init(stack("nf4", 1), **PARAMS), torch.ones(1, 1))
    repacked = stack("nf4", 1)
    repacked[1].weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(ValueError, match=r"repacked 1\.weight"):
        fs.init(repacked)
    state = fs.init(stack("torchao", 1))
    with pytest.raises(ValueError, match=r"tensor subclasses.*to_module"):
        fs.export(state, tmp_path)
    fs.export(state, tmp_path, only="0.*")
    x = torch.ones(1, 1)
    assert_identical(fs.to_module(state)(x), stack("torchao", 1)(x))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", ["nested", "int8", "torchao int8"])
@pytest.mark.parametrize("options", [{"offload": "weights"}, {"memory": "1GB"}], ids=str)
def test_they_stream_from_the_host_and_move_back_and_forth(base, kind, options):
    with with_host():
        state = init(with_adapters(load(base, kind)), **options)
    storage = storage_of(state)
    with storage.collective_call("a move"):  # A budget brings them back for the second step.
        move(storage, storage.footprint.least(storage.offload), room=0)
    assert all(leaf.is_cpu for leaf in state.frozen.values() if leaf.numel() > 256)
    check(train(state), reference(with_adapters(load(base, kind))))
    assert bool(storage.flat_shards) == ("offload" in options)
