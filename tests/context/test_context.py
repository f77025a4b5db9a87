"""A sequence that is split over ranks trains as it does in one process of plain PyTorch."""

import copy
import random
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from diffusers import ContextParallelConfig
from peft import LoraConfig, get_peft_model
from torch import nn

import funcshard as fs
from funcshard.context import logits, of_transformers
from funcshard.state.state import storage_of
from tests.support.budgets import Shortage, peak, taken, warnings_logged
from tests.support.device import assert_close, on_device
from tests.support.hosts import on_hosts
from tests.support.pool import run_on
from tests.support.sequences import (
    JOBS,
    Job,
    any_loss,
    decoder,
    of_type,
    own_loss,
    padded,
    text,
    video,
    video_loss,
    wan,
)

SMALL_UNITS = {"transport": "collective", "bucket_size": 1024}
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def plain(job, model, steps):
    """Each step's loss and norm, the weights, and their average."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    optimizer, numbers = torch.optim.SGD(params.values(), 0.1, momentum=0.9), []
    ema = {name: param.detach().clone() for name, param in params.items()}
    for number in range(steps):
        optimizer.zero_grad()
        (loss := job.loss(model, job.batch(number))).backward()
        numbers.append([loss.item(), nn.utils.clip_grad_norm_(params.values(), 1).item()])
        optimizer.step()
        ema = {name: ema[name].lerp(param.detach(), 0.5) for name, param in params.items()}
    return numbers, params, ema


def start(model, size, **options):
    options = {"ema": fs.EMA(0.5), "context_parallel": size, **SMALL_UNITS, **options}
    return fs.init(model, fs.optim.sgd(0.1, momentum=0.9), **options)


def train(job, state, stop, **options):
    step, numbers = fs.train_step(job.loss, clip_norm=1, **options), []
    for number in range(state.step, stop):
        state, metrics = step(state, fs.shard_batch(job.batch(number), like=state))
        numbers.append([metrics.loss, metrics.grad_norm])
    return numbers, *fs.gather([state.trainable, state.ema])


def probe(layer):
    """A module that sees the results of `layer`, and may have the hooks that it may not."""
    result, forward = nn.Identity(), layer.forward
    layer.forward = lambda x: result(forward(x))
    return result


def compare(job, size, build=None, microbatches=1, **options):
    model = (build or job.build)()
    expected = plain(job, copy.deepcopy(model), 2)
    found = train(job, start(model, size, **options), 2, microbatches=microbatches)
    assert_close(found, expected, **CLOSE)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_one_group_equals_plain_pytorch(name, shard):
    compare(JOBS[name], fs.world_size(), shard=shard)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", of_transformers.MODELS)
def test_each_decoder_that_is_taken_equals_plain_pytorch(kind):
    model, job = of_type(kind), Job(None, padded, any_loss)
    expected = plain(job, copy.deepcopy(model), 1)
    assert_close(train(job, start(model, 2), 1), expected, **CLOSE)


@pytest.mark.ranks(2)
def test_what_would_take_a_part_for_the_whole_is_refused():
    def continued(model, batch):
        cache = model(batch["input_ids"], use_cache=True).past_key_values
        return model(**batch, past_key_values=cache).loss

    hooked, flux2 = wan(), JOBS["flux2"]
    hooked.blocks[1].register_forward_hook(lambda *_: None)
    alora = LoraConfig(r=2, task_type="CAUSAL_LM", alora_invocation_tokens=[5])
    for message, model, loss, batch in [
        ("no cache of it", decoder(), continued, text),
        ("WanTransformerBlock has the forward hook", hooked, video_loss, video),
        ("forward hook", get_peft_model(decoder(), alora), own_loss, text),
        ("kv_cache_mode", flux2.build(), partial(flux2.loss, kv_cache_mode="extract"), flux2.batch),
    ]:
        with pytest.raises(ValueError, match=message):
            fs.train_step(loss)(start(model, 2), batch(0))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["wan", "padded"])
@pytest.mark.parametrize(
    "options",
    [
        {"microbatches": 2},
        {"shard": "params", "remat": True},
        {"memory": "1GB", "microbatches": "auto"},
    ],
    ids=["microbatches", "remat", "memory"],
)
def test_with_data_parallelism_beside_it(name, options):
    compare(JOBS[name], 2, **options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["wan", "packed"])
def test_lora_with_the_librarys_own_checkpointing(name):
    def build():
        model = JOBS[name].build()
        (
            getattr(model, "enable_gradient_checkpointing", None)
            or model.gradient_checkpointing_enable
        )()
        targets = ["to_q", "to_v", "proj_out", "q_proj", "down_proj"]
        return get_peft_model(
            model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        )

    compare(JOBS[name], 2, build, shard="params")


@pytest.mark.ranks(2)
def test_the_loss_in_tiles():
    with mock.patch.multiple(logits, _TILE_BYTES=0, _LEAST_TOKENS=1):
        compare(JOBS["padded"], 2, shard="params")


def resume(folder, size, stop):
    run, job = fs.RunFolder(folder), JOBS["wan"]
    state = run.resume(start(job.build(), size, shard="params"))
    result = train(job, state, stop)
    run.save(state.latest())
    return result[1:]


def test_a_run_resumes_with_other_groups(tmp_path):
    for ranks, size, stop in ((4, 4, 1), (2, 1, 2), (4, 2, 3)):
        results = run_on(ranks, resume, tmp_path, size, stop)
    assert_close(results[0], plain(JOBS["wan"], wan(), 3)[1:], **CLOSE)


@pytest.mark.ranks(4)
def test_sums_counts_and_collected_rows_count_each_example_once():
    def loss(model, batch):
        each = model(batch["clip"], batch["time"], batch["text"]).sample.square().flatten(1).mean(1)
        return each.sum(), {"rows": fs.Collected(each), "count": fs.Summed(len(each))}

    (total, aux), state = loss(model := wan(), video(0)), start(wan(), 2)
    total.backward()
    batch = fs.shard_batch(video(0), like=state)
    for metrics in (fs.eval_step(loss)(state, batch), fs.train_step(loss)(state, batch)[1]):
        assert_close([metrics.loss, metrics.weight], [total.item(), 4.0], **CLOSE)
        assert_close(metrics.aux, {"rows": aux["rows"].rows, "count": 4.0}, **CLOSE)
    norm = nn.utils.get_total_norm([param.grad for param in model.parameters()])
    assert_close(metrics.grad_norm, norm.item(), **CLOSE)


@pytest.mark.ranks(4)
def test_a_group_shares_its_draws_and_its_parts_drop_out_apart():
    def loss(model, batch):
        draws = [torch.rand(1).item(), random.random()]
        result = own_loss(model, batch)
        seen.append([*draws, torch.rand(1).item()])
        return result

    random.seed(fs.rank())
    model, seen, masks = decoder(attention_dropout=0.5), [], []
    for layer in model.model.layers:
        probe(layer.mlp).register_forward_hook(lambda *_: masks.append(torch.rand(1).item()))
    state = start(model, 2)
    fs.train_step(loss)(state, fs.shard_batch(text(0), like=state))
    everyone = [None] * 4
    torch.distributed.all_gather_object(everyone, (seen, masks))
    draws, masks = zip(*everyone, strict=True)
    assert draws[0] == draws[1] != draws[2] == draws[3]
    assert len({each for own in masks for each in own}) == 8
    sampler = fs.BatchSampler(8, 4, shuffle=False, like=state)
    assert next(iter(sampler)) == [[0, 1], [2, 3]][fs.rank() // 2]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_one_ranks_shortage_has_all_repeat_the_step(stage):
    job, model = JOBS["padded"], decoder()
    state = start(model, 2, memory="1GB", shard="params")
    Shortage(probe(model.model.layers[1].input_layernorm), stage).arm(1)
    with warnings_logged() as lines:
        assert_close(train(job, state, 2), plain(job, decoder(), 2), **CLOSE)
    assert len(lines) == (fs.rank() == 0)


@pytest.mark.ranks(2)
def test_a_group_whose_batches_or_paths_differ_is_refused_and_goes_on():
    job, generator = JOBS["wan"], torch.Generator().manual_seed(fs.rank())
    state, step = start(wan(), 2, shard="params"), fs.train_step(video_loss)

    def own_noise(model, batch):
        noise = on_device(torch.randn(batch["noise"].shape, generator=generator))
        return video_loss(model, batch | {"noise": noise})

    def twice(model, batch):
        return sum(video_loss(model, batch) for _ in range(1 + fs.rank()))

    def skipping(model, batch):
        return video_loss(model, batch) if fs.rank() else model.proj_out.bias.sum()

    with pytest.raises(ValueError, match="different paths"):
        fs.train_step(skipping)(start(wan(), 2), video(0))
    for message, call in {
        "their batches differ.*like=state": lambda: step(state, fs.shard_batch(video(0))),
        "different batches": lambda: step(state, None if fs.rank() else video(0)),
        "inputs to WanTransformer3DModel differ": lambda: fs.train_step(own_noise)(state, video(0)),
        "different paths": lambda: fs.train_step(twice)(state, video(0)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert_close(train(job, state, 1), plain(job, wan(), 1), **CLOSE)


@pytest.mark.ranks(2)
def test_what_cannot_be_split_is_refused_by_name():
    hybrid = {"layer_types": ["conv", "full_attention"]}
    for message, model, size in [
        ("cannot split a Linear", nn.Linear(2, 2), 2),
        ("divide the number of ranks, 2", wan(), 4),
        ("3 attention heads", wan(num_attention_heads=3), 2),
        ("1 attention heads", decoder(num_attention_heads=1, num_key_value_heads=1), 2),
        ("Lfm2Model: of transformers' decoders", decoder("Lfm2", **hybrid), 2),
    ]:
        with pytest.raises(ValueError, match=message):
            start(model, size)
    experts = decoder("Mixtral", num_local_experts=2, output_router_logits=True)
    with pytest.raises(ValueError, match="output_router_logits"):
        fs.train_step(own_loss)(start(experts, 2), text(0))
    with pytest.raises(ValueError, match="capture=True"):
        fs.train_step(own_loss, capture=True)(start(decoder(), 2), text(0))


@pytest.mark.ranks(2)
def test_diffusers_own_split_is_refused_before_or_after_init():
    state = fs.init(model := wan())
    with mock.patch("torch.accelerator.device_count", return_value=1):
        model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2))
    for call in (lambda: fs.train_step(video_loss)(state, video(0)), lambda: fs.init(model)):
        with pytest.raises(ValueError, match="enable_parallelism"):
            call()


@pytest.mark.ranks(2)
def test_outside_a_step_and_with_a_cache_the_model_is_whole():
    def loss(model, batch):
        seen.append(model.generate(batch["input_ids"], max_new_tokens=3))
        return own_loss(model, batch)

    seen, ids, state = [], text(0)["input_ids"], start(model := decoder(), 2)
    functions = dict(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS)
    fs.eval_step(loss)(state, text(0))
    if fs.rank() == 0:
        seen.append(model.generate(on_device(ids), max_new_tokens=3))
    assert_close(seen, [decoder().generate(ids, max_new_tokens=3)] * len(seen))
    assert dict(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS) == functions


@pytest.mark.ranks(2)
def test_a_rank_holds_about_half_of_the_activations():
    def held(size):
        state, step = (
            start(decoder(vocab_size=500), size),
            fs.train_step(own_loss, autodiff="autograd"),
        )
        before = taken() and torch.cuda.memory_allocated()
        with peak() as found:
            step(state, text(0, 1, 1024))
        return found.bytes - before

    assert held(2) < 0.6 * held(1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["wan", "padded"])
def test_the_last_resort_for_a_long_sequence_equals_plain_pytorch(name):
    job, model = JOBS[name], JOBS[name].build()
    state, tiles = start(model, 2, memory="1GB"), []

    def needs_tiles(layer, args):
        """As if only a quarter of a rank's tokens fitted."""
        if args[0].shape[1] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        tiles.append(args[0].shape[1])

    inner = [m for n, m in model.named_modules() if n.endswith(("1.ffn.net.2", "1.mlp.down_proj"))]
    probe(inner[0]).register_forward_pre_hook(needs_tiles)
    with warnings_logged() as lines:
        found = train(job, state, 2)
    assert_close(found, plain(job, job.build(), 2), **CLOSE)
    assert tiles and all("tokens in tiles" in line for line in lines)


@pytest.mark.ranks(2)
def test_a_group_across_hosts_meets_through_gloo_and_survives_an_error():
    def failing(model, batch):
        return video_loss(model, batch) if fs.rank() else 1 / 0

    with on_hosts(0, 1):
        state = start(wan(), 2)
        assert storage_of(state).model.context._pipes is None
        with pytest.raises(ZeroDivisionError):
            fs.train_step(failing)(state, video(0))
        assert_close(train(JOBS["wan"], state, 1), plain(JOBS["wan"], wan(), 1), **CLOSE)
