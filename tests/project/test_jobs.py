"""The four jobs in `examples/`, with their own models, data and losses, against plain PyTorch."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate
from transformers import GPT2Config, GPT2LMHeadModel

import funcshard as fs
from examples import latent_diffusion, long_video, lora, pose_diffusion, video_animation
from tests.support.device import DEVICE, assert_close, on_device
from tests.support.mixed import update_error
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, sgd_pair
from tests.support.pool import run_on


def batches(dataset, count, rows=5):
    for start in range(0, count * rows, rows):
        yield default_collate([dataset[index] for index in range(start, start + rows)])


def seeded(build):
    torch.manual_seed(0)
    return build()


def names_with(part, model):
    return {name for name, _ in model.named_parameters() if part in name}


def assert_metrics(metrics, loss, norm):
    assert (metrics.loss, metrics.grad_norm) == pytest.approx((loss.item(), norm), rel=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", LEVELS)
def test_video_animation(shard):
    job, (rule, make_optimizer) = video_animation, adamw_pair()
    model = seeded(job.Animator)
    plain = Plain(model, make_optimizer, trainable=names_with(".motion_modules.", model))
    plain.model.unet.disable_gradient_checkpointing()
    state = fs.init(model, rule, trainable=job.TRAINABLE, shard=shard)
    step = fs.train_step(job.loss_fn, microbatches=2)
    for uses, batch in zip([(True, False), (False, True)], batches(job.Clips(), 2), strict=True):
        state, metrics = step(state, fs.shard_batch(batch), uses[fs.rank()])
        assert {len(bank) for bank in model.banks} == {uses[fs.rank()]}
        first = job.loss_fn(plain.model, {key: v[:3] for key, v in batch.items()}, uses[0])
        second = job.loss_fn(plain.model, {key: v[3:] for key, v in batch.items()}, uses[1])
        loss = (3 * first + 2 * second) / 5
        assert_metrics(metrics, loss, plain.step(loss))
    plain.check(state)


def test_long_video_in_a_group_trains_as_one_process_does(tmp_path):
    for ranks in (1, 2):
        options = {"steps": 2, "frames": 3, "context_parallel": None, "memory": None}
        run_on(ranks, long_video.train, SimpleNamespace(out=tmp_path / f"{ranks}", **options))
    states = [fs.init(seeded(long_video.build), fs.optim.adamw(0.01)) for _ in range(3)]
    one, two = (fs.RunFolder(tmp_path / f"{n}").resume(states[n]).trainable for n in (1, 2))
    assert_close(two, one, atol=1e-3, rtol=0)  # A step moves a weight by 0.01.
    assert not any(torch.equal(one[n], states[0].trainable[n]) for n in one if "lora_B" in n)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", LEVELS)
def test_latent_diffusion(shard):
    job, model = latent_diffusion, seeded(latent_diffusion.LatentDiffusion)
    rule = fs.optim.adamw(fs.optim.warmup(0.004, 2), eps=1e-3, weight_decay=0.1)
    plain = Plain(model, adamw_pair()[1], trainable=names_with("unet.", model))
    state = fs.init(model, rule, trainable=job.TRAINABLE, shard=shard)
    step = fs.train_step(job.loss_fn)
    for lr, batch in zip([0.0, 0.002, 0.004], batches(job.CaptionedBars(), 3), strict=True):
        state, metrics = step(state, fs.shard_batch(batch))
        plain.optimizer.param_groups[0]["lr"] = lr
        loss = job.loss_fn(plain.model, batch)
        assert_metrics(metrics, loss, plain.step(loss))
    plain.check(state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", LEVELS)
def test_pose_diffusion(shard):
    job, (rule, make_optimizer) = pose_diffusion, adamw_pair(0.003)
    model = seeded(job.PoseDiffusion)
    plain = Plain(model, make_optimizer, ema=lambda updates: [0.0, 0.0, 0.9999][updates])
    state = fs.init(model, rule, ema=job.ema_after(2), shard=shard)
    step = fs.train_step(job.loss_fn, clip_norm=1.0)
    norms = []
    for batch in batches(job.Poses(), 3):
        state, metrics = step(state, fs.shard_batch(batch))
        loss = job.loss_fn(plain.model, batch)
        norms.append(plain.step(loss, clip_norm=1.0))
        assert_metrics(metrics, loss, norms[-1])
        assert metrics.unused == plain.unused
    assert max(norms) > 1 and len(plain.unused) > 120
    plain.check(state)


def test_pose_diffusion_goes_on_from_its_run_folder_and_exports_the_average(tmp_path):
    for folder, steps in [("unbroken", 2), ("broken", 1), ("broken", 2)]:
        pose_diffusion.train(steps, tmp_path / folder, save_every=5)
    assert (tmp_path / "broken" / "step-00000001" / "funcshard.json").exists()
    file = "unet/diffusion_pytorch_model.safetensors"
    assert_identical(load_file(tmp_path / "broken" / file), load_file(tmp_path / "unbroken" / file))


def check_fp16(model, loss_fn, data, *, precision, scale, trainable=None, clip_norm=None):
    """SGD passes a wrong factor in the gradient on to the update."""
    rule, make_optimizer = sgd_pair(0.01, weight_decay=0.0)
    state = fs.init(model, rule, trainable=trainable, precision=precision)
    step, start = fs.train_step(loss_fn, clip_norm=clip_norm), fs.gather(state.trainable)
    plain = Plain(model, make_optimizer, trainable=start.keys())
    scaler = torch.amp.GradScaler(DEVICE, init_scale=scale)
    for batch in batches(data, 2, rows=4):
        state, metrics = step(state, fs.shard_batch(batch))
        plain.optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = loss_fn(plain.model, on_device(batch))
        scaler.scale(loss).backward()
        scaler.unscale_(plain.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(plain.params.values(), clip_norm or torch.inf).item()
        assert metrics.loss_scale == scaler.get_scale()
        assert (metrics.loss, metrics.grad_norm) == pytest.approx((loss.item(), norm), rel=0.01)
        scaler.step(plain.optimizer)
        scaler.update()
    assert update_error(state, plain, start) < 0.02


@pytest.mark.ranks(2)
def test_latent_diffusion_in_fp16():
    job, model = latent_diffusion, seeded(latent_diffusion.LatentDiffusion)
    options = {"precision": "fp16", "scale": 65536, "trainable": job.TRAINABLE}
    check_fp16(model, job.loss_fn, job.CaptionedBars(), **options)


@pytest.mark.ranks(2)
def test_pose_diffusion_in_fp16():
    job, model = pose_diffusion, seeded(pose_diffusion.PoseDiffusion)
    check_fp16(model, job.loss_fn, job.Poses(), precision=job.PRECISION, scale=1024, clip_norm=1.0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shard", LEVELS)
def test_lora(shard):
    sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.6}
    config = GPT2Config(
        **sizes, bos_token_id=0, eos_token_id=0, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    model = seeded(lambda: lora.with_adapters(GPT2LMHeadModel(config)))
    plain = Plain(model, adamw_pair()[1])
    state = fs.init(model, lora.make_optimizer(0.01, eps=1e-3), shard=shard)
    step = fs.train_step(lora.loss_fn, microbatches=8, clip_norm=1.0)
    norms = []
    for _ in range(3):
        lengths = torch.randint(1, 12, (26,)).tolist()
        batch = lora.pad([torch.randint(32, (length,)).tolist() for length in lengths])
        state, metrics = step(state, fs.shard_batch(batch))
        loss = plain.model(**batch).loss
        norms.append(plain.step(loss, clip_norm=1.0))
        assert_metrics(metrics, loss, norms[-1])
        assert metrics.weight == len(lengths)
    assert max(norms) > 1 and 1 in lengths
    plain.check(state)
    held_out = fs.eval_step(lora.loss_fn, microbatches=8)(state, fs.shard_batch(batch))
    assert held_out.loss == pytest.approx(plain.model(**batch).loss.item(), rel=1e-4)


def by_bytes(paragraphs, **_):
    return {"input_ids": [list(paragraph.encode()) for paragraph in paragraphs]}


def test_lora_reads_text_saved_on_windows_and_holds_out_unseen_paragraphs(tmp_path):
    paragraphs = [f"café {number}\nend" for number in range(20)]
    path = tmp_path / "text.txt"
    path.write_text("\n \n".join(paragraphs * 2), encoding="utf-8-sig", newline="\r\n")
    examples, held_out = lora.make_examples(lora.read_text(path), by_bytes)
    assert [bytes(ids).decode() for ids in examples] == paragraphs[:18]
    assert [bytes(ids).decode() for ids in held_out] == paragraphs[18:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*text.txt"),
        ("café au lait".encode("cp1252"), "text.txt is not UTF-8"),
        ("text".encode("utf-16-le"), "text.txt has NUL bytes"),
        (b"\xef\xbb\xbf \r\n", "text.txt is empty"),
        (b"One paragraph.\n\nAnother.", "too short"),
    ],
)
def test_lora_says_what_is_wrong_with_a_file(content, message, tmp_path):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(lora.DataError, match=message):
        lora.make_examples(lora.read_text(path), by_bytes)
