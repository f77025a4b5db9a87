"""Live ranks, and one process, in a real kernel. The tests share it, and the last ones end it."""

import ipaddress
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import funcshard as fs
from funcshard.runtime.tracebacks import SWITCH
from tests.support.kernel import Kernel, wait_until

SETUP = """
import os, time, torch
import funcshard as fs
from tests.support.models import mlp, mse, regression
from tests.support.plain import Plain, adamw_pair

rule, make_optimizer = adamw_pair()
model = mlp()

def batch_at(step):
    return regression(seed=step)

@fs.train_step
def step(model, batch, hook=None):
    if hook:
        hook()
    return mse(model, batch)

def check(state):
    plain = Plain(mlp(), make_optimizer, ema=0.9)
    for number in range(state.step):
        plain.step(mse(plain.model, batch_at(number)))
    plain.check(state, atol=1e-4)
"""
INIT = "state = fs.init(model, rule, ema=fs.EMA(0.9))"
TRAIN = """
state = state.latest()
for _ in range(3):
    state, metrics = step(state, fs.shard_batch(batch_at(state.step)))
"""
TRAIN_UNTIL_INTERRUPTED = """
state = state.latest()
for number in range(100):
    state, metrics = step(state, fs.shard_batch(batch_at(state.step)))
    if number == 2:
        print("under way", flush=True)
time.sleep(600)
"""
WAIT = "print('under way', flush=True); time.sleep(600)"


def on_ranks(code):
    return f"%%px\n{code.strip()}"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel.run(SETUP)
    yield kernel
    kernel.close()


@pytest.fixture
def live(kernel):
    """The kernel, with a fresh state on two ranks."""
    kernel.run("import funcshard as fs; ranks = fs.start_ranks(2)")
    kernel.run(on_ranks(SETUP + INIT))
    return kernel


@contextmanager
def waiting(kernel, **seconds):
    """Change how long the kernel waits for its ranks."""
    kernel.run("from unittest import mock")
    kernel.run(f"mock.patch.multiple('funcshard.notebook.job', **{seconds}).start();")
    try:
        yield
    finally:
        kernel.run("mock.patch.stopall()")


def assert_trains_on(kernel, wrap=on_ranks):
    kernel.run(wrap(TRAIN + "assert state.step >= 3; check(state)"))


def test_cells_in_one_process_can_be_run_again_in_any_order(kernel):
    for cell in (INIT, TRAIN, "state", TRAIN, SETUP, TRAIN, INIT, "state", TRAIN):
        kernel.run(cell)
    assert kernel.value("state.step") == 3
    assert "donated" in kernel.run("Out[max(Out)]").displays[0]["text/html"]

    kernel.run("step(state, batch_at(state.step))")  # Drops the result.
    assert "state.latest()" in kernel.attempt("step(state, batch_at(state.step))").error
    assert_trains_on(kernel, str)

    assert "ZeroDivisionError" in kernel.attempt("step(state, batch_at(0), lambda: 1 / 0)").error
    assert_trains_on(kernel, str)

    assert "KeyboardInterrupt" in kernel.attempt(TRAIN_UNTIL_INTERRUPTED, ["under way"]).error
    assert_trains_on(kernel, str)


def test_one_process_shows_the_cells_frames_for_a_typo_and_for_a_stop(kernel):
    kernel.run(INIT)
    typo = kernel.attempt("step(state, batch_at(0), lambda: tpyo)")
    stop = kernel.attempt(f"def wait(): {WAIT}\nstep(state, batch_at(0), wait)", ["under way"])
    for cell, name in [(typo, "NameError"), (stop, "KeyboardInterrupt")]:
        assert name in cell.error and f"Cell In[{cell.number}]" in cell.error
        assert "/funcshard/" not in cell.error and "/torch/" not in cell.error
    assert len(typo.error.splitlines()) < 30


def test_running_init_again_frees_the_old_state_unless_out_holds_it(kernel):
    watch = "import weakref; old = weakref.ref(state._content)"
    for cell in (INIT, TRAIN, "display(state)", watch, INIT):
        kernel.run(cell)
    assert kernel.value("old() is None")
    for cell in ("state", watch, INIT):
        kernel.run(cell)
    assert kernel.value("old() is not None")
    kernel.run("%reset -f out")
    assert kernel.value("old() is None")


def test_ranks_train_between_cells_and_the_kernel_pulls_their_weights(live):
    live.run(on_ranks(TRAIN))
    live.run("assert fs.start_ranks(2) is ranks")
    live.run(on_ranks(TRAIN))
    live.run("""
        plain = Plain(mlp(), make_optimizer, ema=0.9)
        for number in range(6):
            plain.step(mse(plain.model, batch_at(number)))
        ema = ranks.pull("state.ema")
        torch.testing.assert_close(ema, plain.ema)
        assert {type(leaf) for leaf in ema.values()} == {torch.Tensor}
    """)
    assert "state.trainable" in live.attempt("ranks.pull('state')").error
    assert "as a string" in live.attempt("ranks.pull(ema)").error


def test_values_and_definitions_reach_the_ranks(live):
    live.run("%%px --local\nclass Shared:\n    size = 3")
    live.run("ranks.push(scale=torch.tensor(2), twice=lambda x: 2 * x)")
    assert live.value("(ranks.pull('twice(scale * Shared.size)').item(), Shared.size)") == (12, 3)
    live.run("from math import sqrt as root\nranks.push(grown=lambda x: x * root(9))")
    compiled = "torch.compile(lambda: grown(scale), backend='eager', fullgraph=True)()"
    assert live.value(f"ranks.pull({compiled!r}).item()") == 6
    assert "all ranks" in live.attempt("%%px --targets 0\n1").error
    assert "without %%px" in live.attempt("%px fs.start_ranks(2)").error


def test_errors_name_the_cell_by_its_number_even_after_a_reset(live):
    live.run("%reset -f in")
    cell = live.attempt("%%px --local\nimport funcshard as fs\n1 / (fs.world_size() - 1)")
    assert f"Cell In[{cell.number}], line 3" in cell.error and "In[0]" not in cell.error
    assert "/funcshard/" not in cell.error
    number = live.run("%%px --local\ndef broken():\n    return 1 / 0").number
    assert f"Cell In[{number}], line 3" in live.attempt("broken()").error
    assert f'"<cell {number}>", line 3' in live.attempt("%px broken()").error


def test_the_switch_for_tracebacks_works_from_the_kernel_and_on_the_ranks(live):
    def shows_all():
        error = live.attempt("%px step(state, batch_at(0), lambda: 1 / 0)").error
        return "/funcshard/step/" in error

    for where in ("", "%px "):
        live.run(f"{where}%env {SWITCH}=off")
        assert shows_all()
        live.run(f"{where}del os.environ[{SWITCH!r}]")
        assert not shows_all()


def test_pulling_from_a_stale_state_gives_advice_that_works_in_a_plain_cell(live):
    live.run("%px step(state, batch_at(0));")
    advice = "%px state = state.latest()"
    assert advice in live.attempt("ranks.pull('state.ema')").error
    live.run(f"{advice}\nranks.pull('state.ema');")


def test_ranks_have_the_environment_of_torchrun(live):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"]
    printed = live.run(f"%px print(*map(os.environ.get, {names}))").printed
    assert sorted(printed.splitlines()) == ["0 0 2 127.0.0.1", "[rank 1] 1 1 2 127.0.0.1"]


def test_output_is_labelled_and_equal_values_show_once(live):
    cell = live.run(on_ranks("state"))
    assert cell.printed == "" and ["2 ranks" in d["text/html"] for d in cell.displays] == [True]
    cell = live.run("%px 10 + fs.rank()")
    assert (cell.displays, cell.printed) == ([{"text/plain": "10"}], "[rank 1] 11\n")
    bar = "if fs.rank():\n    for n in range(3): print(f'\\r{n}/2', end='', flush=True)"
    assert live.run(on_ranks(bar)).printed == "[rank 1] 2/2\n"


def test_text_figures_and_displays_of_rank_0_keep_their_order(live):
    code = """
if fs.rank() == 0:
    import matplotlib.pyplot as plt
    from IPython.display import clear_output
    %matplotlib inline
    print("before")
    handle = display(1, display_id=True)
    print("after")
    handle.update(2)
    clear_output()
    plt.plot([0, 1])
"""
    cell = live.run(on_ranks(code))
    shown = ["stream", "display_data", "stream", "update_display_data", "clear_output"]
    assert cell.kinds == [*shown, "display_data"]
    assert cell.printed == "before\nafter\n" and "image/png" in cell.displays[-1]


def test_output_of_progress_bars_native_code_and_forks_arrives(live):
    code = """
from tqdm.auto import trange
if fs.rank():
    os.write(1, "natïve\\n".encode())
    list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: print("fork")))
else:
    for _ in trange(3, mininterval=0): pass
"""
    printed = live.run(on_ranks(code)).printed
    for text in ("[rank 1] natïve\n", "[rank 1] fork\n", "\r 33%", "\r100%"):
        assert text in printed
    cell = live.run("%px for number in range(20000): print(number)")
    others = [line for line in cell.printed.splitlines() if line.startswith("[rank 1]")]
    assert others == [f"[rank 1] {number}" for number in range(20000)]
    assert len(cell.kinds) < 1000  # Jupyter's limit for one second.


@pytest.mark.parametrize(
    ("code", "where"),
    [
        ("step(state, batch_at(0), lambda: 1 / 0)", "ranks 0, 1"),
        ("step(state, batch_at(0), lambda: 1 / (1 - fs.rank()))", "rank 1"),
        ("time.sleep(0.3 * fs.rank()); 1 / (1 - fs.rank()); step(state, batch_at(0))", "rank 1"),
        ("1 / fs.rank(); fs.init(model)", "rank 0"),
        ("1 / fs.rank()", "rank 0"),
    ],
)
def test_an_error_shows_once_and_training_goes_on(live, code, where):
    error = live.attempt(on_ranks(code)).error
    assert error.startswith(f"On {where}:\n") and code in error and "line 2" in error
    assert error.count("ZeroDivisionError") == 1 and len(error.splitlines()) < 15
    assert_trains_on(live)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("if fs.rank(): step(state, batch_at(0))", "rank 0 is at the end of the cell"),
        ("raise ValueError(fs.rank())", "ValueError: 0\nOn rank 1: ValueError: 1"),
        ("x = (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("exit()", "SystemExit"),
    ],
)
def test_other_mistakes_are_named(live, code, message):
    assert message in live.attempt(on_ranks(code)).error
    assert_trains_on(live)


@pytest.mark.parametrize(
    "code",
    [
        TRAIN_UNTIL_INTERRUPTED,
        "if fs.rank(): print('under way'); time.sleep(600)\nstep(state, batch_at(0))",
        "if fs.rank(): print('under way'); time.sleep(600)",
    ],
    ids=["in the loop", "one waits in a step", "one has finished"],
)
def test_an_interrupt_stops_all_ranks_and_training_goes_on(live, code):
    """The cue to interrupt is the cell's own output, so this also shows that it streams."""
    error = live.attempt(on_ranks(code), ["under way"]).error
    assert "state.latest()" in error and "<cell " in error and "/funcshard/" not in error
    assert_trains_on(live)


def test_a_double_click_on_stop_lets_the_ranks_clean_up(live):
    code = """
cleaned = False
try:
    torch.distributed.barrier()
    print("under way", flush=True)
    time.sleep(600)
finally:
    print("stopping", flush=True)
    time.sleep(0.5)
    cleaned = True
"""
    with waiting(live, _PATIENCE=60, _DOUBLE_CLICK=60):  # A busy machine clicks slowly.
        cell = live.attempt(on_ranks(code), ["under way", "stopping"])
    assert "have stopped" in cell.error and "close" not in cell.error + cell.printed
    live.run("%px assert cleaned")


@pytest.mark.parametrize(
    "code",
    [
        f"await asyncio.sleep(0)\n%px {WAIT}",
        f"async def task():\n    %px {WAIT}\nawait asyncio.gather(task())",
        f"await asyncio.sleep(0)\nfs.launch(lambda: exec({WAIT!r}, {{'time': time}}), nprocs=1)",
    ],
    ids=["px", "px in a task", "launch"],
)
def test_an_interrupt_reaches_ranks_from_a_cell_that_awaits(live, code):
    error = live.attempt(f"import asyncio\n{code}", ["under way"]).error
    assert "CancelledError" in error and "/funcshard/" not in error
    assert_trains_on(live)


def test_a_rank_that_is_interrupted_while_it_awaits_leaves_that_cell(live):
    code = """
import asyncio
go, went_on = asyncio.Event(), False
torch.distributed.barrier()
asyncio.get_running_loop().call_later(0.1, print, "under way")
await go.wait()
went_on = True
"""
    assert "have stopped" in live.attempt(on_ranks(code), ["[rank 1] under way"]).error
    live.run(on_ranks("go.set(); await asyncio.sleep(0.01); assert not went_on"))
    assert "cannot await" in live.attempt("%%px --local\nawait asyncio.sleep(0)").error


def test_a_second_interrupt_frees_the_kernel_from_a_rank_that_goes_on(live):
    stubborn = """
import signal
heard = []
signal.signal(signal.SIGINT, lambda *_: heard.append(True))
if fs.rank() == 0:
    print("under way", flush=True)
    while not heard: time.sleep(0.01)
    print("ignored", flush=True)
    while not os.path.exists("release"): time.sleep(0.01)
    print("more than a pipe holds" * 50000)
    open("finished", "w").close()
"""
    with waiting(live, _PATIENCE=0.1):
        error = live.attempt(on_ranks(stubborn), ["under way", "ignored"]).error
    assert "no longer" in error and "close" not in error
    assert "still running" in live.attempt("%px 1").error
    (live.folder / "release").touch()
    wait_until((live.folder / "finished").exists)
    wait_until(lambda: live.attempt("%px 1").error is None)
    assert "state.latest()" in live.attempt(on_ranks(TRAIN_UNTIL_INTERRUPTED), ["under way"]).error
    assert_trains_on(live)


def listening_addresses(pid):
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(os.readlink(descriptor))
    for table in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:
                raw = bytes.fromhex(fields[1].partition(":")[0])  # In little-endian words.
                yield ipaddress.ip_address(
                    b"".join(raw[at : at + 4][::-1] for at in range(0, len(raw), 4))
                )


def test_everything_listens_on_loopback(live):
    live.run(on_ranks("state = fs.init(model, transport='collective')\n" + TRAIN))
    processes = [live.process, *live.process.children(recursive=True)]
    assert len(processes) >= 4
    for process in processes:
        addresses = list(listening_addresses(process.pid))
        assert addresses or process.cmdline()[0] == "/bin/sh", process  # The launcher's monitor.
        assert all(address.is_loopback for address in addresses), process


def assert_all_end(kernel, ending, spared=None):
    processes = [child for child in kernel.process.children(recursive=True) if child.pid != spared]
    assert len(processes) >= 2
    ending()

    def ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(ended, processes)))
    assert not list(kernel.folder.glob("tmp/funcshard-*"))
    files = {path.name for path in (kernel.folder / "ipython").rglob("*") if path.is_file()}
    assert {name for name in files if not name.startswith("history.sqlite")} <= {"README"}


def test_closing_the_ranks_waits_for_a_background_save(live):
    slow_save = """
from funcshard.checkpoint.folder import Draft
Draft.write = lambda *args, write=Draft.write: (time.sleep(1), write(*args))
fs.save(state, "late", background=True)
"""
    live.run(on_ranks(TRAIN + slow_save))
    live.run("ranks.close()")
    live.run(f"{INIT}; state = fs.load('late', like=state); assert state.step == 3; check(state)")


def test_ranks_end_when_one_dies_and_with_the_kernel_and_can_start_again(live):
    def kill_a_rank():
        cell = on_ranks("if fs.rank(): os.kill(os.getpid(), 9)\nstep(state, batch_at(0))")
        error = live.attempt(cell).error
        assert "rank 1 was killed by SIGKILL" in error and "fs.start_ranks again" in error
        assert "fs.start_ranks again" in live.attempt("%px 1").error

    assert_all_end(live, kill_a_rank)

    live.run("ranks = fs.start_ranks(1)")
    assert live.run("%px print(6 * 7)").printed == "42\n"
    assert_all_end(live, live.restart)

    live.run("import funcshard as fs; fs.start_ranks(1)")
    live.run("%px import subprocess; loader = subprocess.Popen(['sleep', '600'])")
    live.run("import os, time\nif not (fork := os.fork()): time.sleep(600); os._exit(0)")
    fork = live.value("fork")  # It outlives the kernel, with copies of its file descriptors.
    try:
        assert_all_end(live, live.process.kill, spared=fork)
    finally:
        os.kill(fork, 9)


def test_start_ranks_says_what_it_needs(monkeypatch):
    with pytest.raises(ValueError, match="nprocs must be an integer"):
        fs.start_ranks(0)
    with pytest.raises(RuntimeError, match=r"use fs\.launch"):
        fs.start_ranks(2)
    monkeypatch.setitem(sys.modules, "IPython", None)
    with pytest.raises(ModuleNotFoundError, match="`notebook` extra"):
        fs.start_ranks(2)
