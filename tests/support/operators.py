"""Holds lazy weights to plain tensors, on the samples that torch tests its own operators with.

    python -m tests.support.operators                             # every sample of every operator
    python -m tests.support.operators --operators 50 --samples 1  # a draw, which --seed changes
    python -m tests.support.operators 'linalg.*' mul              # operators by name

Importing the samples changes torch's global settings, so tests run this as a process of its own.
"""

import argparse
import faulthandler
import random
import sys
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.support.lazy_parity import MODES, compare

DTYPES = torch.float32, torch.complex64, torch.int64
KNOWN = {
    ("*prod", "second gradient"): "that of one element is zero, and a subclass gets none",
    ("linalg.pinv*", "torch.float32 != torch.bfloat16"): "autocast reaches into the plain kernel",
    ("*.bilinear", "result 0: Tensor-likes are not close"): "the same, on the CPU",
    ("tensor_split", "not allocated"): "torch reads the indices before it dispatches",
}
"""By a glob over operators and a part of the error."""


def is_known(op, error):
    return any(fnmatchcase(op.full_name, glob) and part in str(error) for glob, part in KNOWN)


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def cases(op, dtype, limit, seed):
    """Each sample as a function of its tensors, and those tensors."""
    torch.manual_seed(seed)
    requires_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    requires_grad &= dtype != torch.int64
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad, set_seed=False))
    numbers = range(len(samples))
    if limit is not None and limit < len(samples):
        numbers = random.Random(f"{seed} {op.full_name} {dtype}").sample(numbers, limit)
    for number in numbers:
        sample = samples[number]
        flat, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        yield number, partial(call, op, flat, structure), list(filter(is_dense, flat))


def call(op, flat, structure, *tensors):
    given = iter(tensors)
    args, kwargs = tree_unflatten([next(given) if is_dense(v) else v for v in flat], structure)
    return op(*args, **kwargs)


def sweep(ops, limit, seed):
    counts = Counter()
    for op in ops:
        notes = {}
        for dtype in (each for each in DTYPES if each in op.supported_dtypes("cpu")):
            for number, function, tensors in cases(op, dtype, limit, seed):
                counts["samples"] += 1
                for mode in MODES if dtype == torch.float32 else MODES[:2]:
                    for position, verdict, detail in compare(function, tensors, mode):
                        if verdict != "same" and is_known(op, detail):
                            verdict = "known"
                        counts[verdict] += 1
                        where = f"{dtype}, sample {number}, tensor {position}, {mode}"
                        notes.setdefault((verdict, dtype), f"{where}: {detail!r:.250}")
        for (verdict, _), note in notes.items():
            if verdict != "same":
                print(f"{verdict}: {op.full_name}, {note}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["*"], help="globs over operators' names")
    parser.add_argument("--operators", type=int, help="how many of those to draw")
    parser.add_argument("--samples", type=int, help="the most for each operator and dtype")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faulthandler.enable()  # A kernel that is handed a tensor without memory may crash.
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    named = (op for op in op_db if any(fnmatchcase(op.full_name, glob) for glob in options.names))
    ops = [op for op in named if not op.has_nondeterministic_output]
    if options.operators:
        ops = random.Random(options.seed).sample(ops, options.operators)
    counts = sweep(ops, options.samples, options.seed)
    print(f"{len(ops)} operators:", ", ".join(f"{n} {what}" for what, n in counts.items()))
    sys.exit(bool(counts["different"] or counts["failed"] or not counts["same"]))


if __name__ == "__main__":
    main()
