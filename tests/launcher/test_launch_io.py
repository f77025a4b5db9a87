"""`fs.launch` as its user sees it: in a notebook's kernel, at a terminal, and when it is ended."""

import os
import pty
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from jupyter_client.manager import start_new_kernel

import funcshard as fs
from tests.support.models import mlp
from tests.support.pool import run_on

pytestmark = pytest.mark.cpu("launchers")

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


def running(pids):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, pids))


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(120, cwd=folder, env=ENVIRONMENT)

    def run(self, code, on_output=lambda text: None):
        """What the cell shows, with the traceback if it fails."""
        shown = []

        def hook(message):
            content = message["content"]
            shown.extend([content.get("text", ""), *content.get("traceback", [])])
            on_output("".join(shown))

        self.client.execute_interactive(code, timeout=240, output_hook=hook)
        return "".join(shown)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    assert kernel.run(SET_UP) == ""
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


SET_UP = """
%colors nocolor
import os, time, torch, funcshard as fs
from tqdm import tqdm

torch.nn.Linear(300, 300)(torch.ones(300, 300)).sum().backward()  # torch has its threads now.
SCALE = 1

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE
"""

TRAINING = """
def train(go):
    torch.backends.cudnn.benchmark = False
    torch.manual_seed(0)
    model = Net(2, 1)
    state = fs.init(model, fs.optim.sgd(0.1))
    step = fs.train_step(lambda model, x: torch.ops.aten.mean(model(x)), autodiff="autograd")
    for _ in tqdm(range(3), desc=f"étape {fs.rank()}", mininterval=0):
        state, _ = step(state, torch.ones(1, 2))
    print(f"rank {fs.rank()} waits")
    while not os.path.exists(go):
        time.sleep(0.05)
    model.load_state_dict(fs.gather(state.trainable))
    return model

models = fs.launch(train, GO, nprocs=2)
torch.manual_seed(0)
SCALE = 0
print(type(models[1]) is Net, round((Net(2, 1).bias - models[1].bias).item(), 4))
print(models[0](torch.ones(2)).abs().item())  # The class still sees the notebook's variables.
"""

EDITED = """
def train():
    print(os.getpid())
    state = fs.init(Net(2, 1))
    if fs.rank() == 1:
        return {}["no such key"]
    fs.train_step(lambda model, x: model(x).mean(), autodiff="autograd")(state, torch.ones(1, 2))

try:
    fs.launch(train, nprocs=2)
except KeyError as error:
    cause = str(error.__cause__)
    raise
"""

ENDLESS = """
def train():
    loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
    print("pids", os.getpid(), loader._workers[0].pid)
    time.sleep(300)

fs.launch(train, nprocs=2)
"""


@pytest.mark.slow
def test_a_notebook_launches_edits_the_cell_and_launches_again(kernel, tmp_path):
    def release_the_ranks(shown):  # They end only after their output has been seen.
        if all(f"rank {r} waits\n" in shown and f"étape {r}: 100%" in shown for r in (0, 1)):
            (tmp_path / "go").touch()

    shown = kernel.run(TRAINING.replace("GO", repr(str(tmp_path / "go"))), release_the_ranks)
    assert "True 0.3\n0.0\n" in shown
    assert "\rétape 1:  33%" in shown

    shown = kernel.run(EDITED)
    assert shown.endswith("KeyError: 'no such key'")
    assert 'line 5, in train\n    return {}["no such key"]' in shown.partition("on rank 1")[2]
    assert kernel.run("print('on rank 1' in cause, 'in train' in cause)") == "True True\n"
    pids = re.findall(r"^\d+$", shown, re.MULTILINE)
    assert [psutil.pid_exists(int(pid)) for pid in pids] == [False] * 2


def test_interrupting_the_kernel_ends_the_ranks_and_their_children(kernel):
    pids = []

    def interrupt(shown):
        if not pids and shown.count("\n") == 2:
            pids.extend(running(int(word) for word in shown.split() if word.isdigit()))
            kernel.manager.interrupt_kernel()

    assert "KeyboardInterrupt" in kernel.run(ENDLESS, interrupt)
    assert len(pids) == 4
    assert running(pids) == []
    assert kernel.run("print(SCALE in (0, 1))") == "True\n"


SCRIPT = """
import os, signal, subprocess, sys, time, funcshard as fs
from multiprocessing import shared_memory

def work():
    memory = shared_memory.SharedMemory(create=True, size=8)
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 300"])
    print(sys.stdout.isatty(), sys.stderr.isatty(), memory.name)
    if fs.rank():
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(300)

fs.launch(work, nprocs=2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /dev/shm")
def test_ranks_have_the_terminal_and_nothing_outlives_a_killed_launcher():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", SCRIPT]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=terminal, stderr=terminal) as launcher:
        os.close(terminal)
        with open(screen, closefd=False) as lines:
            reports = [lines.readline().split() for _ in range(2)]
        pids = [child.pid for child in psutil.Process(launcher.pid).children(recursive=True)]
        shared = [Path("/dev/shm", report[-1]) for report in reports]
        existed = [path.exists() for path in shared]
        launcher.kill()
    deadline = time.monotonic() + 30
    while running(pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    os.close(screen)
    assert [report[:2] for report in reports] == [["True", "True"]] * 2
    assert len(pids) >= 6  # Each rank has a child, and multiprocessing's resource tracker.
    assert running(pids) == []
    assert (existed, [path.exists() for path in shared]) == ([True] * 2, [False] * 2)


def test_a_killed_rank_is_named_and_its_children_end(tmp_path):
    def work():
        (tmp_path / str(subprocess.Popen(["sleep", "300"]).pid)).touch()
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match=r"rank 0 was killed by SIGKILL.*out of memory"):
        fs.launch(work, nprocs=1)
    (child,) = tmp_path.iterdir()
    assert running([int(child.name)]) == []


def test_what_cannot_be_sent_is_named():
    state, lock = fs.init(mlp()), threading.Lock()
    with pytest.raises(TypeError, match=r"cannot send argument 2 .*A State belongs to its ranks"):
        fs.launch(print, 0, {"state": state}, nprocs=2)
    with pytest.raises(
        TypeError, match=r"cannot send `lock`, which <lambda> uses, .*_thread\.lock"
    ):
        fs.launch(lambda: lock, nprocs=2)
    with pytest.raises(TypeError, match="needs a function, not a NoneType"):
        fs.launch(None, nprocs=2)


def test_what_cannot_be_sent_back_is_named():
    def attempt(pick):
        from funcshard.launcher.worker import _returned

        with pytest.raises(TypeError, match=rf"cannot send back what rank {fs.rank()}") as raised:
            _returned(pick(fs.init(mlp())), ())
        return str(raised.value)

    assert "fs.gather(state.trainable)" in run_on(2, attempt, lambda state: state)[1]
    assert "Make it whole with fs.gather" in run_on(2, attempt, lambda state: state.trainable)[0]


def test_torchs_special_modules_can_be_sent():
    aten = torch.ops.aten
    assert run_on(2, lambda: aten.neg(torch.ops.aten.ones([1])).item()) == [-1, -1]
