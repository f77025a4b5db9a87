"""The kernels compile for real GPUs, with 128-bit accesses and no spills. No GPU is needed."""

import re
import subprocess
from unittest import mock

import numpy as np
import pytest
import torch

from funcshard import ops
from tests.support.kernel_checks import DTYPES, Leaf, adamw_step, wide

pytestmark = pytest.mark.cpu("compiling with no GPU")

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402

from funcshard.ops import kernels  # noqa: E402

GPUS = [80, 90]
SIZE = 4096
ACCESS = re.compile(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")


def compiled(operation, gpu, *arguments):
    """What launching `operation` would run, specialised by Triton's own launch code."""
    name = f"{operation}_kernel"
    with mock.patch.object(kernels, name, mock.MagicMock()) as recorder:
        getattr(kernels, f"launch_{operation}")(*arguments)
    args, kwargs = recorder.__getitem__.return_value.call_args
    kernel, target = getattr(kernels, name), GPUTarget("cuda", gpu, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
    return triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))


def vector_bytes(kernel):
    """How many bytes a program loads and stores in 128-bit accesses."""
    moved = {"ld": 0, "st": 0}
    for kind, lanes, bits in ACCESS.findall(kernel.asm["ptx"]):
        if int(lanes or 1) * int(bits) == 128:
            moved[kind] += 16 * 32 * kernels.WARPS
    return moved["ld"], moved["st"]


def assert_no_spills(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
    assert " STACK:0 " in subprocess.check_output(command, cwd=folder, text=True)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reduce_moves_all_data_in_vectors(dtype, count, gpu, tmp_path):
    out = torch.zeros(SIZE, dtype=wide(dtype))
    sources, weights = [out.to(dtype)] * count, [torch.ones((), dtype=torch.float64)] * count
    kernel = compiled("reduce", gpu, out, sources, weights, True)
    block = kernels.BLOCK
    expected = block * (out.itemsize + count * dtype.itemsize), block * out.itemsize
    assert vector_bytes(kernel) == expected
    assert_no_spills(kernel, tmp_path)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_update_moves_all_aligned_data_in_vectors(dtype, count, gpu, tmp_path):
    master = torch.zeros(SIZE, dtype=wide(dtype))
    segments = ops.Segments(np.array([[0, 0, 0, SIZE]]))
    adamw = adamw_step([Leaf(SIZE)], master.to(dtype), master, master, master, 0.9)
    destinations = [master.to(dtype)] * count
    kernel = compiled("update", gpu, segments, master, destinations, adamw)
    # It reads the master, gradient, two moments and EMA, and writes all but the gradient.
    buffer, narrow = (kernels.BLOCK * t.itemsize for t in (master, dtype))
    assert vector_bytes(kernel) == (4 * buffer + narrow, 4 * buffer + count * narrow)
    assert_no_spills(kernel, tmp_path)


def test_the_launches_that_leave_buffers_out_compile():
    master = torch.zeros(SIZE)
    measure = compiled("reduce", 90, master, [], [], True)
    assert vector_bytes(measure) == (4 * kernels.BLOCK, 0)
    measure = compiled("reduce", 90, master.bfloat16(), [], [], True)
    assert vector_bytes(measure) == (2 * kernels.BLOCK, 0)
    segments = ops.Segments(np.array([[0, 0, 0, SIZE]]))
    cast = compiled("update", 90, segments, master, [master.bfloat16()], None)
    assert vector_bytes(cast) == (4 * kernels.BLOCK, 2 * kernels.BLOCK)
    idle = compiled("update", 90, segments, master, [], None)
    assert vector_bytes(idle) == (0, 0)


def test_a_size_beyond_32_bits_reaches_the_kernel_whole():
    kernel = compiled("reduce", 90, torch.empty(1 << 32, device="meta"), [], [], True)
    assert kernel.src.signature["size"] == "i64"


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("count", [2, 64])
def test_the_rows_of_a_collective_are_read_in_vectors_a_few_at_a_time(count, gpu, tmp_path):
    rows = torch.zeros(count, SIZE + 64, dtype=torch.bfloat16)
    sources, weights, block = rows[:, 64:], rows.view(torch.float64)[:, 0], kernels.BLOCK
    summed = compiled("reduce", gpu, torch.zeros(SIZE), [sources], [weights], False)
    averaged = compiled("average", gpu, sources[0], sources, weights)
    for kernel, stored in [(summed, 4 * block), (averaged, 2 * block)]:
        loaded, found = vector_bytes(kernel)
        assert loaded >= min(count, 8) * 2 * block and found == stored
        assert_no_spills(kernel, tmp_path)
