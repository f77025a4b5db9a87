"""`weights=`: each rank reads its slices of safetensors files into a model on the meta device."""

import json
from unittest import mock

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn

import funcshard as fs
from benchmarks import resident
from funcshard.weights import files
from tests.support.architectures import CASES, CHECKPOINTED, TEXT, build, tokens
from tests.support.device import assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical


def on_meta(make, *args, **kwargs):
    with torch.device("meta"):
        return make(*args, **kwargs)


def leaves(state):
    return fs.gather(state.trainable | state.frozen)


def assert_holds(state, model):
    assert_identical(leaves(state), dict(model.named_parameters()))
    assert_identical(state.buffers, dict(model.named_buffers()))


def llama(kind=tf.LlamaForCausalLM, **options):
    torch.manual_seed(0)
    return kind(tf.LlamaConfig(**TEXT, tie_word_embeddings=True, pad_token_id=0, **options))


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))


def logits(state, ids):
    with fs.bind(state) as model:
        return model(on_device(ids)).logits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tied model in indexed files, as transformers saves it."""
    path = tmp_path_factory.mktemp("llama")
    llama().save_pretrained(path, max_shard_size=4000)
    assert len(list(path.glob("*.safetensors"))) > 2
    return path


@pytest.fixture
def file(tmp_path):
    save_file(mlp(1).state_dict(), tmp_path / "mlp.safetensors")
    return tmp_path / "mlp.safetensors"


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shard", LEVELS)
def test_a_single_file_trains_like_the_model_that_it_was_saved_from(shard, file):
    rule, optimizer = adamw_pair()
    names = ["0.weight", "4.weight", "4.bias"]
    for model in (on_meta(mlp), mlp(2)):
        plain = Plain(mlp(1), optimizer, trainable=names, ema=0.5)
        state = fs.init(model, rule, trainable=names, ema=fs.EMA(0.5), shard=shard, weights=file)
        state, _ = fs.train_step(mse)(state, fs.shard_batch(regression()))
        plain.step(mse(plain.model, regression()))
        plain.check(state)
        assert_close(dict(model.state_dict()), dict(plain.model.state_dict()))


@pytest.mark.ranks(1, 2)
def test_an_indexed_folder_stays_tied_and_gets_its_rotary_buffer(folder):
    state = fs.init(on_meta(llama), shard="params", weights=str(folder))
    assert_holds(state, llama())
    assert any("inv_freq" in name for name in state.buffers)
    with fs.bind(state) as model:
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_tied_leaf_is_found_under_any_of_its_names(tmp_path):
    tensors = llama().state_dict()
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert_holds(fs.init(on_meta(llama), weights=tmp_path), llama())


def test_a_model_that_lost_its_tie_is_refused(folder):
    model = llama().to("meta")
    with pytest.raises(ValueError, match=r"lm_head\.weight.*tie_weights\(\)"):
        fs.init(model, weights=folder)
    model.tie_weights()
    assert_holds(fs.init(model, weights=folder), llama())


def test_the_base_models_prefix_comes_and_goes(folder, tmp_path):
    assert_holds(fs.init(on_meta(llama, tf.LlamaModel), weights=folder), llama().model)
    llama().model.save_pretrained(tmp_path)
    assert_holds(fs.init(on_meta(llama), weights=tmp_path), llama())


def test_a_buffer_that_is_no_longer_saved_is_computed_and_not_read(tmp_path):
    tensors = dict(llama().named_parameters())
    save_file(tensors | {"model.rotary_emb.inv_freq": torch.ones(4)}, tmp_path / "a.safetensors")
    assert_holds(fs.init(on_meta(llama), weights=tmp_path), llama())


@pytest.mark.parametrize("name", [name for name in CASES if name not in CHECKPOINTED])
def test_a_saved_architecture_comes_back(name, tmp_path):
    model = build(name).model
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(tmp_path)
    else:
        save_file(
            {k: v.contiguous() for k, v in model.state_dict().items()}, tmp_path / "a.safetensors"
        )
    blank = build(name).model.to("meta")
    getattr(blank, "tie_weights", lambda: None)()
    assert_holds(fs.init(blank, weights=tmp_path), model)


@pytest.mark.ranks(2)
def test_new_adapters_start_as_peft_starts_them_and_train(folder):
    rule, optimizer = adamw_pair()
    model = on_meta(lambda: with_lora(llama()))
    state, ids = fs.init(model, rule, shard="params", weights=folder), tokens()
    assert_close(logits(state, ids), llama()(ids).logits)
    start = fs.gather(state.trainable)
    assert all(bool(leaf.any()) == ("lora_A" in name) for name, leaf in start.items())

    plain = Plain(with_lora(llama()), optimizer)
    plain.model.load_state_dict(start, strict=False)
    for _ in range(2):
        state, _ = fs.train_step(lambda m, x: m(x, labels=x).loss)(state, fs.shard_batch(ids))
        plain.step(plain.model(ids, labels=ids).loss)
    plain.check(state)


def test_a_saved_adapter_loads_over_its_base_and_a_new_head_starts_fresh(folder, tmp_path, caplog):
    def classifier():
        base = llama(tf.LlamaForSequenceClassification)
        return with_lora(base, task_type="SEQ_CLS", init_lora_weights=False)

    fresh = fs.init(on_meta(classifier), weights=folder)
    assert "start fresh: base_model.model.score" in caplog.text and "lora_A" not in caplog.text
    assert (
        0.01 < fresh.trainable["base_model.model.score.modules_to_save.default.weight"].std() < 0.03
    )

    trained, ids = classifier(), tokens()
    trained.base_model.model.model.load_state_dict(
        {
            k.replace("q_proj.", "q_proj.base_layer."): v
            for k, v in llama().model.state_dict().items()
        },
        strict=False,
    )
    trained.save_pretrained(tmp_path)
    state = fs.init(on_meta(classifier), weights=[folder, tmp_path])
    assert_close(logits(state, ids), trained(ids).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"use_dora": True}, "lora_magnitude_vector"), ({"init_lora_weights": "pissa"}, "pissa")],
)
def test_adapters_that_are_computed_from_the_base_are_refused(options, message, folder):
    model = with_lora(llama(), **options).to("meta")
    model.tie_weights()
    with pytest.raises(ValueError, match=message):
        fs.init(model, weights=folder)


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"kasa_config": peft.KasaConfig()},
    ],
    ids=["pissa", "olora", "kasa"],
)
def test_an_adapter_that_rewrites_its_base_matches_peft_or_is_refused(options, folder, tmp_path):
    trained, ids, adapter = with_lora(llama(), **options), tokens(), tmp_path / "adapter"
    for name, param in trained.named_parameters():
        if "lora_B" in name:
            param.data += 0.3
    fs.export(fs.init(trained), adapter)
    fs.export(fs.init(trained), whole := tmp_path / "whole.safetensors")
    expected = peft.PeftModel.from_pretrained(llama(), adapter)(ids).logits
    for weights in (adapter, whole):
        assert_close(logits(fs.init(with_lora(llama(), **options), weights=weights), ids), expected)
    cases = [(options, [folder, adapter]), (options, folder)]
    if "init_lora_weights" in options:
        cases += [({}, [folder, adapter]), ({}, adapter)]
    for settings, weights in cases:
        with pytest.raises(ValueError, match=f"made with {next(iter(options))}.* rewrites the"):
            fs.init(with_lora(llama(), **settings), weights=weights)


def test_dora_loads_and_keeps_the_base_that_it_was_measured_on(folder, tmp_path):
    trained, ids = with_lora(llama(), use_dora=True, init_lora_weights=False), tokens()
    trained.save_pretrained(tmp_path)
    model = with_lora(llama(initializer_range=0.5), use_dora=True)
    assert_close(logits(fs.init(model, weights=[folder, tmp_path]), ids), trained(ids).logits)
    fs.init(with_lora(llama(), use_dora=True), weights=folder)
    with pytest.raises(ValueError, match=r"lora_magnitude_vector.* a base that `weights` would"):
        fs.init(with_lora(llama(initializer_range=0.5), use_dora=True), weights=folder)


@pytest.mark.ranks(2)
def test_distilgpt2_gives_the_logits_of_from_pretrained(distilgpt2):
    model = on_meta(tf.GPT2LMHeadModel, tf.AutoConfig.from_pretrained(distilgpt2))
    state = fs.init(model, trainable=[], shard="params", weights=distilgpt2)
    ids = torch.tensor([[464, 3290, 318]])
    expected = tf.GPT2LMHeadModel.from_pretrained(distilgpt2)(ids).logits
    assert_close(logits(state, ids), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def distilgpt2():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.mark.ranks(2)
def test_stored_tensors_take_the_dtype_of_the_model(file, tmp_path):
    state = fs.init(on_meta(mlp).bfloat16(), trainable=[], shard="params", weights=file)
    assert_holds(state, mlp(1).bfloat16())
    narrow = tmp_path / f"{fs.rank()}.safetensors"
    save_file(mlp(1).half().state_dict(), narrow)
    assert_holds(fs.init(on_meta(mlp), shard="params", weights=narrow), mlp(1).half().float())


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.bias": None, "2.bias": None}, r"lacks these frozen leaves.*0\.bias, 2\.bias"),
        ({"0.bias": (9, torch.half), "4.bias": (1, torch.half)}, r"0\.bias is \(10,\).*4\.bias"),
        ({"4.bias": (3, torch.int8)}, r"4\.bias.*quantised"),
        ({"4.bias": (3, torch.float8_e4m3fn)}, r"4\.bias.*quantised"),
        ({"4.bias": None, "4.beta": (3, torch.half)}, r"lacks 4\.bias.*other names: 4\.beta"),
    ],
    ids=["missing", "misshapen", "int8", "float8", "renamed"],
)
def test_missing_and_misshapen_tensors_are_listed(changes, message, tmp_path):
    tensors = {name: leaf for name, leaf in mlp().state_dict().items() if name not in changes}
    tensors |= {name: torch.ones(new[0], dtype=new[1]) for name, new in changes.items() if new}
    save_file(tensors, path := tmp_path / f"{fs.rank()}.safetensors")
    with pytest.raises(ValueError, match=message):
        fs.init(on_meta(mlp), trainable="4.*", shard="params", weights=path)


def test_statistics_that_the_file_lacks_are_refused_unless_they_are_to_start_fresh(tmp_path):
    save_file(dict(nn.BatchNorm1d(2).named_parameters()), tmp_path / "a.safetensors")
    for model in (on_meta(nn.BatchNorm1d, 2), nn.BatchNorm1d(2)):
        with pytest.raises(ValueError, match=r"fresh=\['running_mean', 'running_var'\]"):
            fs.init(model, weights=tmp_path)
        assert_holds(fs.init(model, weights=tmp_path, fresh="running_*"), nn.BatchNorm1d(2))


def with_head(name="head", classes=3):
    return nn.ModuleDict({"body": nn.Linear(2, 2), name: nn.Linear(2, classes)})


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("options", [{"name": "fc"}, {"classes": 2}], ids=["renamed", "resized"])
def test_a_new_head_must_be_asked_for(device, options, tmp_path):
    save_file((saved := with_head()).state_dict(), tmp_path / "a.safetensors")
    with torch.device(device):
        model = with_head(**options)
    name = options.get("name", "head")
    with pytest.raises(ValueError, match=rf"fresh=\['{name}.weight', '{name}.bias'\]"):
        fs.init(model, weights=tmp_path)
    fs.init(model, weights=tmp_path, fresh=f"{name}.*")
    assert_close(model.body.state_dict(), saved.body.state_dict())
    assert 0 < model[name].weight.abs().max() < 1


def test_a_file_of_what_was_trained_needs_a_real_base(tmp_path):
    fs.export(fs.init(mlp(1)), tmp_path, only="4.*")
    fs.init(model := mlp(2), trainable="4.*", weights=tmp_path)
    expected = mlp(2).state_dict() | mlp(1)[4:].state_dict()
    assert_close(dict(model.state_dict()), dict(expected))
    for model, trainable in [(on_meta(mlp), "4.*"), (mlp(), "*")]:
        with pytest.raises(ValueError, match=r"lacks .*0\.weight"):
            fs.init(model, trainable=trainable, weights=tmp_path)


def test_a_tie_or_a_bias_that_the_file_contradicts_is_refused(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save_file(model.state_dict(), tmp_path / "a.safetensors")
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=r"ties 1\.weight to 0\.weight"):
        fs.init(model, weights=tmp_path)
    with pytest.raises(ValueError, match=r"holds 1\.bias, and the model's layers"):
        fs.init(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False)), weights=tmp_path)


class Transposes(nn.Linear):
    def _load_from_state_dict(self, tensors, prefix, *args):
        tensors[prefix + "weight"] = tensors[prefix + "weight"].T
        super()._load_from_state_dict(tensors, prefix, *args)

    def _save_to_state_dict(self, tensors, prefix, keep_vars):
        super()._save_to_state_dict(tensors, prefix, keep_vars)
        tensors[prefix + "weight"] = tensors[prefix + "weight"].T


class Copies(nn.Linear):
    def _load_from_state_dict(self, tensors, prefix, *args):
        self.weight.data.copy_(tensors[prefix + "weight"] * 2)
        self.bias.data.zero_()


def own_ways():
    def rename(module, tensors, prefix, *_):
        tensors[prefix + "3.bias"] = tensors.pop(prefix + "old_bias")

    def derive(module, _):
        module.total = module.weight.detach().sum()

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    model = nn.Sequential(Transposes(3, 3), Transposes(3, 4), Copies(3, 3), nn.Linear(3, 3), normed)
    model.register_load_state_dict_pre_hook(rename)
    model[3].register_buffer("total", torch.zeros(()), persistent=False)
    model[3].register_load_state_dict_post_hook(derive)
    return model


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_modules_own_code_for_loading_and_saving_runs(device, tmp_path):
    torch.manual_seed(0)
    tensors = {key: t.contiguous() for key, t in own_ways().state_dict().items()}
    tensors["old_bias"] = tensors.pop("3.bias")
    for number, old in enumerate(("g", "v")):
        tensors[f"4.weight_{old}"] = tensors.pop(f"4.parametrizations.weight.original{number}")
    save_file(tensors, file := tmp_path / f"{fs.rank()}.safetensors")
    (plain := own_ways()).load_state_dict(tensors)
    with torch.device(device):
        model = own_ways()
    assert_holds(state := fs.init(model, shard="params", weights=file), plain)
    fs.export(state, tmp_path / "out")
    assert_close(load_file(tmp_path / "out/model.safetensors"), dict(plain.state_dict()))


def index_of(**weight_map):
    return json.dumps({"weight_map": weight_map}).encode()


INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({}, "holds no safetensors file"),
        ({"pytorch_model.bin": b"\x80"}, "Pickled weights"),
        ({"model.safetensors": b"version https://git-lfs"}, "LFS pointer"),
        ({"a.safetensors": None, "b.safetensors": None}, "several sets of weights"),
        ({INDEX: b"{"}, "not an index"),
        ({INDEX: b'{"weight_map": {"a": 1}}'}, "not an index"),
        ({INDEX: b"[" * 100_000}, "nested too deeply"),
        ({INDEX: b"[]," * 1_500_001}, "limit of 3,000,000 values"),
        ({INDEX: index_of(**{str(n): str(n) for n in range(100_001)})}, "limit of 100,000 files"),
        (dict.fromkeys(f"a-0000{n}-of-00002.safetensors" for n in (1, 2)), "without their index"),
        ({INDEX: index_of()}, "is empty"),
        ({INDEX: index_of(a="gone.safetensors")}, "missing: gone"),
        ({INDEX: index_of(a="../mlp.safetensors")}, "outside its folder"),
        ({INDEX: index_of(a="1", b="2"), "1": None, "2": None}, "different saves"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_says_what_is_wrong(contents, message, file):
    (folder := file.parent / "folder").mkdir()
    for name, content in contents.items():
        (folder / name).write_bytes(content or file.read_bytes())
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        fs.init(on_meta(mlp), weights=folder)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sharded_variant_loads_unless_there_is_a_choice(legacy, tmp_path):
    llama().half().save_pretrained(tmp_path, max_shard_size=4000, variant="fp16")
    index = tmp_path / "model.safetensors.index.fp16.json"
    if legacy:  # As diffusers once named it.
        index = index.rename(tmp_path / "model.safetensors.fp16.index.json")
    expected = dict(llama().half().float().named_parameters())
    for path in (tmp_path, index):
        assert_identical(leaves(fs.init(on_meta(llama), weights=path)), expected)
    llama().save_pretrained(other := tmp_path / "other")
    file = (other / "model.safetensors").rename(tmp_path / "model.ema.safetensors")
    with pytest.raises(ValueError, match=r"several sets of weights: .*fp16.*json, model\.ema"):
        fs.init(on_meta(llama), weights=tmp_path)
    file.rename(tmp_path / "model.safetensors")
    assert_holds(fs.init(on_meta(llama), weights=tmp_path), llama())


@pytest.mark.parametrize(
    "pattern", ["model-{}.safetensors", "model.fp16-{}.safetensors", "model-{}.fp16.safetensors"]
)
def test_a_shard_without_the_others_is_refused(pattern, file, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    first, second = (folder / pattern.format(f"0000{n}-of-00002") for n in (1, 2))
    save_file(mlp(2)[:3].state_dict(), first)
    for weights in (folder, first, [file, first], [first, first]):
        with pytest.raises(ValueError, match=r"00001-of-00002.* is one shard of several, and 4\.w"):
            fs.init(mlp(), weights=weights)
    assert_holds(fs.init(mlp()[:3], weights=first), mlp(2)[:3])
    save_file(mlp(2)[3:].state_dict(), second)
    assert_holds(fs.init(mlp(), weights=[first, second]), mlp(2))


def test_an_index_saved_on_windows_reads_the_same(file):
    text = json.dumps({"weight_map": {"0.bias": file.name}}, indent=2).replace("\n", "\r\n")
    (file.parent / INDEX).write_bytes(text.encode("utf-8-sig"))
    assert_holds(fs.init(on_meta(mlp), weights=file.parent), mlp(1))


@pytest.mark.ranks(2)
def test_a_file_that_one_rank_lacks_raises_on_all(file):
    with pytest.raises(FileNotFoundError, match="no weights at"):
        fs.init(on_meta(mlp), weights=file.with_name("gone") if fs.rank() else file)
    with pytest.raises(TypeError, match="load_state_dict"):
        fs.init(on_meta(mlp), weights=load_file(file))


def wide():
    return nn.Sequential(*(nn.Linear(4096, 2048, bias=False) for _ in range(2)))


@pytest.fixture
def wide_file(tmp_path):
    tensors = {name: torch.ones(p.shape) for name, p in on_meta(wide).named_parameters()}
    save_file(tensors, tmp_path / "wide.safetensors")
    return tmp_path / "wide.safetensors"


@pytest.mark.ranks(4)
def test_no_rank_touches_even_one_whole_leaf(wide_file, file):
    """Pages of a mapped file count as resident too, so this sees what is read as well as held."""
    options = {"trainable": [], "shard": "params", "transport": "collective"}
    fs.init(on_meta(mlp), weights=file, **options)  # Loads the code.
    with mock.patch.object(files, "_MAPPED_BYTES", 1 << 20):
        resident.reset_peak()
        before = resident._read("status")["VmHWM"]
        state = fs.init(on_meta(wide), weights=wide_file, **options)
        grown = resident._read("status")["VmHWM"] - before
    shards = [leaf.to_local() for leaf in state.frozen.values()]
    assert all(bool((shard == 1).all()) for shard in shards)
    # Its shards, and one slice twice: as mapped and as copied. A whole leaf is four slices.
    assert grown < 5.5 * shards[0].nbytes


def test_a_file_is_not_opened_again_for_each_leaf(tmp_path):
    def model():
        return nn.Sequential(*(nn.Linear(2, 2) for _ in range(100)))

    save_file(model().state_dict(), tmp_path / "a.safetensors")
    with mock.patch.object(files, "safe_open", wraps=files.safe_open) as opened:
        fs.init(on_meta(model), weights=tmp_path)
    assert opened.call_count == 2  # For the names, and for the values.
