"""Sharded trainers of transformers and TRL, against the stock ones with DDP on the same ranks."""

import copy
import os
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import LlamaForCausalLM, Trainer, TrainerCallback

import funcshard as fs
from funcshard.integrations.transformers import sharded
from tests.support import trainers
from tests.support.budgets import Shortage, warnings_logged
from tests.support.device import DEVICE, assert_close, on_device
from tests.support.saving import contents
from tests.support.trainers import arguments, assert_same, build, history, llama, sandbox, table


def levels():
    return ("grads", "params") if fs.world_size() > 1 else ("grads",)


def barrier():
    if fs.world_size() > 1:
        dist.barrier()


def compare(make, kind=Trainer, tolerance=2e-5, levels=levels, **options):
    """Trains `make(kind)`, stock and then at each level. Returns the stock trainer and the last."""
    stock = make(kind)
    stock.train()
    for shard in levels():
        trainer = make(sharded(kind, shard=shard, **options))
        trainer.train()
        assert_same(trainer, stock, tolerance)
    return stock, trainer


def last_level():
    return levels()[-1:]


def accuracy(prediction):
    guesses, labels = prediction.predictions.argmax(-1)[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels).sum() / (labels != -100).sum(), "rows": len(labels)}


class Watcher(TrainerCallback):
    """Reads the weights, and changes a buffer and an attribute."""

    def __init__(self):
        self.norms = []

    def on_step_end(self, args, state, control, model, **_):
        assert model.training
        self.norms.append(model.lm_head.weight.norm().item())
        model.model.rotary_emb.inv_freq.mul_(0.5)
        model.model.layers[0].self_attn.scaling *= 2


@pytest.mark.ranks(1, 2)
def test_training_evaluation_and_callbacks_equal_the_stock_trainers(tmp_path):
    def make(kind):
        options = {"compute_metrics": accuracy, "callbacks": [Watcher()]}
        trainer = build(kind, tmp_path, options=options, eval_strategy="steps", eval_steps=3)
        trainer.model.lm_head.weight.register_hook(lambda grad: grad * 2)
        return trainer

    with sandbox():
        stock, trainer = compare(make, levels=lambda: ("grads", "params"))
        assert trainer.evaluate()["eval_rows"] == 7
        assert_close(*(t.pop_callback(Watcher).norms for t in (trainer, stock)))
        assert trainer.model.lm_head.weight is trainer.model.model.embed_tokens.weight

        # The module has the weights again, so an edit counts, and the moments are kept.
        for each in (stock, trainer):
            each.model.model.norm.weight.data.mul_(2)
        results = [each.predict(each.eval_dataset).predictions for each in (trainer, stock)]
        assert_close(*results)
        for each in (stock, trainer):
            each.args.max_steps = 2
            each.train()
        assert_same(trainer, stock)


class Entropic(Trainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return outputs.loss + outputs.logits.square().mean()


@pytest.mark.ranks(1, 2)
def test_a_subclass_with_lora_and_activation_checkpointing(tmp_path):
    def make(kind):
        settings = {"activation_checkpointing": True, "save_strategy": "steps", "optim": "sgd"}
        return build(kind, tmp_path / kind.__name__, llama(lora=True), **settings)

    with sandbox():
        stock, trainer = compare(make, Entropic)
        barrier()
        loaded = PeftModel.from_pretrained(llama(), tmp_path / "ShardedEntropic/checkpoint-4")
        assert_close(loaded.state_dict(), stock.model.state_dict())
        assert isinstance(trainer, Entropic)


@pytest.mark.ranks(2)
def test_bf16_is_close_and_keeps_fp32_masters(tmp_path):
    with sandbox():
        _, trainer = compare(
            lambda kind: build(kind, tmp_path, bf16=True), Trainer, 2e-2, last_level
        )
        assert trainer.model.dtype == torch.float32
        with fs.bind(trainer.sharded_state) as model:
            assert model.lm_head.weight.dtype == torch.bfloat16


def test_the_scheduler_waits_after_an_overflow_in_fp16(tmp_path):
    with sandbox():
        precision = fs.Precision(torch.float16, loss_scale=2.0**20)
        trainer = build(sharded(Trainer, precision=precision), tmp_path, fp16=True, max_steps=8)
        trainer.train()
        assert 0 < trainer.lr_scheduler.last_epoch == trainer.sharded_state.updates < 8


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            raise InterruptedError


def noisy(rows):
    return trainers.collate(rows if torch.rand(()) < 0.5 else rows[::-1])


@pytest.mark.ranks(1, 2)
def test_a_killed_and_resumed_run_equals_an_unbroken_one(tmp_path):
    def make(name, **options):
        kind = sharded(Trainer, shard=levels()[-1], ema=fs.EMA(0.5))
        settings = {
            "max_steps": 7,
            "save_strategy": "steps",
            "save_steps": step,
            "logging_steps": 1,
        }
        model = llama(attention_dropout=0.3)
        return build(kind, tmp_path / f"{name}{step}", model, options, **settings)

    # A run resumes in mid-epoch, and at an epoch's end with a collator that draws.
    for step, options in (4, {}), (3, {"data_collator": noisy}):
        with sandbox(), mock.patch("torch.load", side_effect=AssertionError):
            unbroken, killed = make("whole", **options), None
            unbroken.train()
            killed = make("parts", callbacks=[Kill()], **options)
            with pytest.raises(InterruptedError):
                killed.train()
            live = fs.gather(killed.sharded_state.trainable)["model.embed_tokens.weight"]
            assert_close(killed.model.lm_head.weight.detach(), live)
            (tmp_path / f"parts{step}/checkpoint-5").mkdir(exist_ok=True)  # A save was cut short.
            resumed = make("parts", **options)
            resumed.train(resume_from_checkpoint=True)
            assert history(resumed)[:-1] == history(unbroken)[:-1]
            for tree in ("trainable", "ema"):
                trees = (fs.gather(getattr(t.sharded_state, tree)) for t in (resumed, unbroken))
                assert_close(*trees, rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_kept_loaded_and_saved(tmp_path, only_model):
    def make(kind):
        settings = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
        settings |= {"eval_steps": 1, "max_steps": 3, "save_total_limit": 2}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
        scores = iter([1, 0, 0])
        options = {"compute_metrics": lambda _: {"score": next(scores)}}
        options["processing_class"] = trainers.tokenizer()
        settings |= {"save_only_model": only_model, "warmup_steps": 0}
        return build(kind, tmp_path / kind.__name__, None, options, **settings, **best)

    with sandbox():
        stock, trainer = compare(make, levels=last_level)
        trainer.save_model(tmp_path / "final")
        barrier()
        kept = sorted((tmp_path / "ShardedTrainer").iterdir())
        assert [folder.name for folder in kept] == ["checkpoint-1", "checkpoint-3"]
        for folder in (tmp_path / "final", kept[0]):
            loaded = LlamaForCausalLM.from_pretrained(folder)
            assert_close(loaded.state_dict(), stock.model.state_dict())
            assert (folder / "tokenizer.json").exists()


@pytest.mark.ranks(2)
def test_a_model_on_meta_trains_and_stays_in_the_state(tmp_path):
    with sandbox():
        stock = build(Trainer, tmp_path)
        stock.save_model(tmp_path / "start")
        barrier()
        with torch.device("meta"):
            model = llama()
        kind = sharded(Trainer, shard="params", weights=tmp_path / "start")
        trainer = build(kind, tmp_path, model)
        # A stock trainer that has evaluated first would train without DDP, so another evaluates.
        expected = build(Trainer, tmp_path).evaluate()["eval_loss"]
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected)
        assert trainer.train().training_loss == pytest.approx(stock.train().training_loss)
        assert_close(model.state_dict(), stock.model.state_dict())
        trainer.save_model(tmp_path / "end")
        barrier()
        weight = load_file(tmp_path / "end/model.safetensors")["model.embed_tokens.weight"]
        assert_close(weight, stock.model.lm_head.weight)


@pytest.mark.cpu("Hub kernels, which a GPU would download")
def test_a_pretrained_model_picks_kernels_for_the_device_and_once_for_each_mode(tmp_path):
    """`from_pretrained` turns Hub kernels on where their package is installed."""
    llama().save_pretrained(tmp_path)
    with sandbox(), mock.patch("transformers.integrations.hub_kernels._kernels_kernelize") as spy:
        model = LlamaForCausalLM.from_pretrained(tmp_path, use_kernels=True)
        spy.reset_mock()
        options = {"callbacks": [Watcher()]}
        build(sharded(Trainer), tmp_path, model, options, eval_strategy="steps").train()
    assert [call.kwargs["device"] for call in spy.call_args_list] == ["cpu"] * 4


def test_peft_saves_a_learned_prompt(tmp_path, caplog):
    def make(kind):
        config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = get_peft_model(llama(), config)
        return build(kind, tmp_path / kind.__name__, model, save_strategy="steps", save_steps=2)

    with sandbox():
        compare(make)
    assert "Since fs.init" not in caplog.text
    files = tmp_path.glob("*/checkpoint-2/adapter_model.safetensors")
    assert_close(*map(load_file, files))


@pytest.mark.ranks(1, 2)
def test_sft_with_packing(tmp_path):
    def make(kind):
        settings = {"packing": True, "max_length": 16, "max_steps": 3, "eval_strategy": "epoch"}
        args, data = arguments(tmp_path, trainers.SFTConfig, **settings), table(27, "text")
        tokenizer = trainers.tokenizer()
        return kind(llama(), args, None, data, data.select(range(7)), tokenizer)

    with sandbox():
        # As on GPUs, so that TRL's own collectives run among those of funcshard.
        compare(make, trainers.SFTTrainer, transport="collective")


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("reference", ["model", "synced", "adapter off"])
def test_dpo_with_its_reference(tmp_path, reference):
    def make(kind):
        settings = {"max_steps": 2, "warmup_steps": 0, "eval_strategy": "steps"}
        settings |= {"sync_ref_model": reference == "synced", "ref_model_sync_steps": 1}
        args = arguments(tmp_path, trainers.DPOConfig, **settings)
        data, model = table(9, "prompt", "chosen", "rejected"), llama(lora="off" in reference)
        other = None if "off" in reference else llama(seed=1)
        sets = {"train_dataset": data, "eval_dataset": data.select(range(3))}
        return kind(model, other, args, **sets, processing_class=trainers.tokenizer())

    with sandbox():
        compare(make, trainers.DPOTrainer, levels=levels if reference == "model" else last_level)


@pytest.mark.ranks(2)
def test_an_output_folder_that_is_used_again_keeps_nothing_of_the_earlier_run(tmp_path):
    def run(kind, **settings):
        settings |= {"eval_strategy": "steps", "save_strategy": "steps", "max_steps": 2}
        trainer = build(kind, tmp_path, eval_steps=2, save_steps=2, **settings)
        trainer.train()
        barrier()
        return trainer

    def assert_resumes_with(last):
        (resumed := build(sharded(Trainer), tmp_path, max_steps=2, learning_rate=0)).train(True)
        assert_close(resumed.model.state_dict(), last.model.state_dict())
        barrier()

    with sandbox():
        run(sharded(Trainer))
        stock = run(Trainer, learning_rate=0.1)
        assert_resumes_with(stock)
        run(sharded(Trainer))
        assert_resumes_with(run(Trainer, learning_rate=0.2, save_only_model=True))
        best = {"save_only_model": True, "load_best_model_at_end": True}
        trainer = run(sharded(Trainer), learning_rate=0.1, **best)
        assert_close(trainer.model.state_dict(), stock.model.state_dict())
        assert not list(tmp_path.glob("checkpoint-2/[of]*"))
        before = contents(tmp_path)
        with pytest.raises(FileExistsError, match="run of a whole model"):
            build(sharded(Trainer), tmp_path, llama(lora=True), save_strategy="steps").train()
        assert contents(tmp_path) == before


class Wrapper(torch.nn.Module):
    """No `PreTrainedModel`."""

    def __init__(self):
        super().__init__()
        self.inner = llama().model

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids).last_hidden_state[..., 0].square().mean()}


MODELS = {
    "whole": lambda: llama(attention_dropout=0.3),
    "lora": lambda: llama(lora=True),
    "plain": Wrapper,
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("model", MODELS)
def test_a_stock_checkpoint_resumes_and_ours_has_its_files_and_stops_a_stock_trainer(
    tmp_path, model
):
    def make(kind, name):
        settings = {"save_strategy": "steps", "save_steps": 2, "logging_steps": 1}
        options = {"processing_class": trainers.tokenizer()}
        return build(kind, tmp_path / name, MODELS[model](), options, **settings)

    def names(name):
        files = os.listdir(tmp_path / name / "checkpoint-4")
        return {file for file in files if not file.startswith(("rng_state", "funcshard"))}

    with sandbox():
        (stock := make(Trainer, "stock")).train()
        barrier()
        start, still = str(tmp_path / "stock/checkpoint-2"), fs.EMA(1 - 1e-9)
        (ours := make(sharded(Trainer, shard=levels()[-1], ema=still), "ours")).train(start)
        assert_close(history(ours)[:-1], history(stock)[:-1], rtol=2e-5, atol=2e-5)
        assert_close(ours.model.state_dict(), stock.model.state_dict())
        barrier()
        assert names("ours") == names("stock") and ours.sharded_state.step == 4
        [file] = Path(start).glob("*.safetensors")  # The average starts from these weights.
        averaged = fs.gather(ours.sharded_state.ema).values()
        sums = (sorted(t.sum().item() for t in ts) for ts in (averaged, load_file(file).values()))
        assert_close(*sums, rtol=1e-5, atol=1e-5)
        # torch 2.16 refuses the file for its format, before it reads our advice.
        with pytest.raises(
            (pickle.UnpicklingError, RuntimeError),
            match=r"Resume it with .*sharded|not in the zipfile format",
        ):
            make(Trainer, "again").train(str(tmp_path / "ours/checkpoint-4"))


@pytest.mark.ranks(2)
def test_the_best_adapter_is_loaded_from_the_weights_alone(tmp_path):
    def make(kind):
        settings = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
        settings |= {"eval_steps": 1, "max_steps": 2, "warmup_steps": 0, "save_only_model": True}
        settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
        options = {"compute_metrics": lambda _, scores=[0, 1]: {"score": scores.pop()}}
        return build(kind, tmp_path / kind.__name__, llama(lora=True), options, **settings)

    with sandbox():
        compare(make, levels=last_level)


def test_a_checkpoint_keeps_its_modes_and_other_files_and_one_in_pieces_is_refused(tmp_path):
    def run(*checkpoint):
        settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
        build(sharded(Trainer), tmp_path, **settings).train(*checkpoint)

    with sandbox():
        run()
        folder = tmp_path / "checkpoint-1"
        (folder / "funcshard/notes.txt").touch()
        patterns = "funcshard/*", "trainer_state.json", "*.pt", "*.bin"
        for file in (file for pattern in patterns for file in folder.glob(pattern)):
            file.chmod(0o600)
        run()
        assert (folder / "funcshard/notes.txt").exists()
        assert {f.stat().st_mode & 0o777 for p in patterns for f in folder.glob(p)} == {0o600}
        shutil.rmtree(folder / "funcshard")
        with pytest.raises(FileNotFoundError, match="has lost its folder"):
            run(True)
        (folder / "global_step1").mkdir()
        with pytest.raises(ValueError, match="DeepSpeed or FSDP"):
            run(True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_evaluation_and_saving_use_the_average_that_is_bound(tmp_path, shard):
    class Averaging(Trainer):
        def evaluate(self, *args, **kwargs):
            with fs.bind(self.sharded_state, weights="ema"):
                self.save_model(tmp_path / "ema")
                return super().evaluate(*args, **kwargs)

    with sandbox():
        kind = sharded(Averaging, shard=shard, ema=fs.EMA(0.9))
        trainer = build(kind, tmp_path, eval_strategy="steps", eval_steps=2, max_steps=2)
        trainer.train()
        [during] = [log["eval_loss"] for log in history(trainer) if "eval_loss" in log]
        after = trainer.evaluate()["eval_loss"]
        saved = LlamaForCausalLM.from_pretrained(tmp_path / "ema")
        expected = build(Trainer, tmp_path, saved).evaluate()["eval_loss"]
        assert [during, after] == pytest.approx([expected] * 2, abs=1e-5)
        assert abs(Trainer.evaluate(trainer)["eval_loss"] - expected) > 1e-3


@pytest.mark.ranks(2)
def test_a_subclass_saves_in_its_own_way_and_another_trainer_goes_on_with_the_optimizer(tmp_path):
    class Saver(Trainer):
        def save_model(self, output_dir, **_):
            os.makedirs(output_dir, exist_ok=True)
            self.saved = copy.deepcopy(self.model.state_dict())

    def make(kind, model=None, **options):
        settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "warmup_steps": 0}
        settings |= {"lr_scheduler_type": "constant"}
        return build(kind, tmp_path / kind.__name__, model, options, **settings)

    with sandbox():
        pair = compare(make, Saver, levels=last_level)
        assert_close(*(each.saved for each in pair))
        seconds = [make(type(t), t.model, optimizers=(t.optimizer, None)) for t in pair]
        for each in seconds:
            each.train()
        assert_same(*seconds)


@pytest.mark.ranks(1, 2)
def test_callbacks_and_subclasses_use_the_model_as_under_the_stock_trainer(tmp_path):
    class Acting(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            adapters = [p for name, p in model.named_parameters() if "lora" in name]
            adapters[0].requires_grad_(fs.world_size() > 1 or state.global_step != 2)
            adapters[1].data.clamp_(-0.1, 0.1)
            if state.is_world_process_zero:
                model.save_pretrained(Path(args.output_dir, f"at-{state.global_step}"))
            barrier()

    class Sampling(Trainer):
        def evaluate(self, *args, **kwargs):
            with torch.no_grad():
                logits = self.model(torch.arange(2, 8, device=DEVICE)[None]).logits
            self.log(metrics := {"eval_peak": logits.max().item()})
            return metrics

    def train(kind, name):
        settings = {"eval_strategy": "steps", "eval_steps": 2}
        model = llama(lora=True, attention_dropout=0.3)  # The draws are torch's own too.
        trainer = build(kind, tmp_path / name, model, {"callbacks": [Acting()]}, **settings)
        trainer.train()
        return trainer, load_file(tmp_path / name / "at-3/adapter_model.safetensors")

    with sandbox():
        stock, expected = train(Sampling, "stock")
        for shard in levels():
            trainer, saved = train(sharded(Sampling, shard=shard), shard)
            assert_same(trainer, stock)
            assert_close(saved, expected)


@pytest.mark.ranks(1, 2)
def test_a_callbacks_own_average_moves_in_bf16(tmp_path):
    class Average(TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            self.shadow = model.lm_head.weight.detach().clone()

        def on_step_end(self, *args, model, **kwargs):
            self.shadow.lerp_(model.lm_head.weight.detach(), 0.001)

    def movement(kind):
        options = {"callbacks": [average := Average()]}
        build(kind, tmp_path, options=options, bf16=True).train()
        return average.shadow.cpu() - llama().lm_head.weight.detach()

    with sandbox():
        expected = movement(Trainer)
        for shard in levels():
            found = movement(sharded(Trainer, shard=shard))
            assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.ranks(1, 2)
def test_schedule_free_gives_its_average_after_training(tmp_path):
    def train(kind):
        settings = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
        (trainer := build(kind, tmp_path, **settings)).train()
        last = trainer.model.lm_head.weight.detach().clone()
        trainer.optimizer.eval()
        assert not torch.allclose(trainer.model.lm_head.weight, last, atol=1e-4)
        return trainer

    with sandbox():
        assert_same(train(sharded(Trainer, shard=levels()[-1])), train(Trainer))


def test_the_stock_loop_tests_no_loss_on_the_host(tmp_path):
    with sandbox():
        trainer = build(sharded(Trainer), tmp_path)
        callers, truth = [], torch.Tensor.__bool__

        def spy(tensor):
            callers.append(sys._getframe(1).f_globals["__name__"])
            return truth(tensor)

        with mock.patch.object(torch.Tensor, "__bool__", spy):
            trainer.train()
            assert "transformers.trainer" not in callers
            build(Trainer, tmp_path).train()
            assert "transformers.trainer" in callers


def test_a_step_reads_no_metrics(tmp_path):
    with sandbox():
        trainer = build(sharded(Trainer), tmp_path, logging_steps=4)
        reads, read = [], fs.Metrics.__getattribute__

        def spy(metrics, name):
            if name != "__class__" and "_read" in object.__getattribute__(metrics, "__dict__"):
                reads.append(trainer.state.global_step)
            return read(metrics, name)

        with mock.patch.object(fs.Metrics, "__getattribute__", spy):
            trainer.train()
        assert reads == [] and "grad_norm" in trainer.state.log_history[0]


@pytest.mark.parametrize("quantised", [False, True])
def test_to_module_may_leave_a_frozen_base_shared(quantised, caplog):
    model = on_device(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1)))
    if quantised:
        from bitsandbytes.nn import Linear4bit

        model[0] = Linear4bit(64, 64, quant_type="nf4").to(DEVICE)
    state, address = fs.init(model, trainable="1.*"), model[0].weight.data_ptr()
    state.trainable["1.bias"].fill_(3)
    assert fs.to_module(state, share_frozen=True)[0].weight.data_ptr() == address
    assert model[1].bias.item() == 3
    assert fs.to_module(state)[0].weight.data_ptr() != address
    with fs.bind(state):
        assert "Since fs.init" not in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deepspeed", "zero.json"),
        ("fsdp", True),
        ("auto_find_batch_size", True),
        ("save_on_each_node", True),
        ("optim", "lomo"),
        ("activation_offloading", True),
        ("torch_compile_mode", "max-autotune"),
        ("bf16_full_eval", True),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, value):
    with sandbox():
        args = copy.copy(arguments(tmp_path))
        setattr(args, name, value)
        with pytest.raises(ValueError, match=f"cannot honour .*{name}"):
            sharded(Trainer, shard="params")(llama(), args)


def test_classes_and_options_that_cannot_be_honoured(tmp_path):
    with pytest.raises(TypeError, match="no option 'level'"):
        sharded(Trainer, level="params")
    with pytest.raises(ValueError, match="shard='param' is unknown"):
        sharded(Trainer, shard="param")
    with pytest.raises(TypeError, match="sharded already"):
        sharded(sharded(Trainer))
    with pytest.raises(TypeError, match="or a subclass"):
        sharded(dict)
    with sandbox():
        with pytest.raises(ValueError, match="Set bf16 or fp16"):
            build(sharded(Trainer, precision="bf16"), tmp_path)
        with pytest.raises(ValueError, match="save_only_model"):
            best = {"load_best_model_at_end": True, "save_only_model": True}
            build(sharded(Trainer, ema=fs.EMA(0.9)), tmp_path, **best)
        with pytest.raises(ValueError, match="no finished checkpoint"):
            build(sharded(Trainer), tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.ranks(1, 2)
def test_with_a_budget_a_shortage_repeats_the_whole_update_or_the_prediction(tmp_path):
    def run(kind):
        model = llama(attention_dropout=0.3)
        trainer = build(kind, tmp_path, model, max_steps=2, eval_strategy="steps")
        if kind is not Trainer:
            Shortage(model.model.layers[0].mlp, "backward").arm(4)
            Shortage(model.lm_head, "forward").arm(7)
        with warnings_logged() as lines:
            trainer.train()
        return trainer, [line.partition(" ran out")[0] for line in lines]

    with sandbox():
        (stock, _), (ours, lines) = run(Trainer), run(sharded(Trainer, memory="1GB"))
        assert_same(ours, stock)
    assert lines == ["Step 1", "An evaluation at step 2"] * (fs.rank() == 0)
