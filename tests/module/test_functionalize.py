"""`fs.functionalize` against the module that it was made from."""

import copy

import pytest
import torch
from torch import nn
from torch.func import grad, jvp, vmap
from torch.utils.checkpoint import checkpoint

import funcshard as fs
from tests.support.device import assert_close
from tests.support.plain import assert_identical


class Net(nn.Module):
    """`head.weight` is tied to `stem.weight`, and `again` is `block` under a second name."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(3, 3)
        self.block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
        self.again = self.block
        self.head = nn.Linear(3, 3)
        self.head.weight = self.stem.weight

    def forward(self, x, *, scale=1.0):
        return scale * self.head(self.again(self.block(self.stem(x))))


BLOCK = ["block.0.weight", "block.0.bias", "block.1.weight", "block.1.bias"]
NAMES = ["stem.weight", "stem.bias", *BLOCK, "head.bias"]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Net().double()


@pytest.fixture
def x(model):
    return torch.randn(5, 3, dtype=torch.float64)


def shifted(tree):
    """Values other than the module's, so that a leaf which is not bound shows."""
    return {name: leaf + torch.rand_like(leaf, dtype=float).to(leaf) for name, leaf in tree.items()}


def loaded(model, *trees):
    """A copy of `model` that holds these tensors."""
    twin = copy.deepcopy(model)
    tensors = twin.state_dict()
    for tree in trees:
        for name, leaf in tree.items():
            tensors[name].copy_(leaf)
    return twin


def gradients(twin, x, names):
    leaves = [twin.get_parameter(name) for name in names]
    return dict(zip(names, torch.autograd.grad(twin(x).square().sum(), leaves), strict=True))


def test_tied_and_twice_registered_tensors_are_one_leaf_under_their_first_name(model):
    _, trainable, frozen, buffers = fs.functionalize(model)
    assert (list(trainable), frozen) == (NAMES, {})
    assert_identical(trainable, dict(model.named_parameters()))
    assert_identical(buffers, dict(model.named_buffers()))
    assert not any(leaf.requires_grad for leaf in trainable.values())


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_outputs_and_batch_norm_buffers_follow_the_module(model, x, training):
    apply, *trees = fs.functionalize(model.train(training), trainable="block.*")
    trainable, frozen, buffers = map(shifted, trees)
    twin = loaded(model, trainable, frozen, buffers)
    for scale in (1.0, 2.0, 3.0):
        output, buffers = apply(trainable, frozen, buffers, x * scale, scale=scale)
        assert_identical(output, twin(x * scale, scale=scale))
        assert_identical(buffers, dict(twin.named_buffers()))
    assert buffers["block.1.num_batches_tracked"] == (6 if training else 0)


@pytest.mark.parametrize("selector", ["*", "head.weight", "again.*"])
def test_grad_sums_over_every_use_of_a_leaf(model, x, selector):
    apply, trainable, frozen, buffers = fs.functionalize(model, trainable=selector)
    trainable, frozen = shifted(trainable), shifted(frozen)

    def loss(trainable, buffers):
        output, buffers = apply(trainable, frozen, buffers, x)
        return output.square().sum(), buffers

    grads, new_buffers = grad(loss, has_aux=True)(trainable, buffers)
    twin = loaded(model, trainable, frozen)
    assert_close(grads, gradients(twin, x, list(trainable)))
    assert_close(new_buffers, dict(twin.named_buffers()))


def test_grad_may_close_over_the_buffers(model, x):
    apply, trainable, frozen, buffers = fs.functionalize(model)
    grads = grad(lambda leaves: apply(leaves, frozen, buffers, x)[0].square().sum())(trainable)
    assert_close(grads, gradients(model, x, NAMES))


def test_backward_reaches_the_trees_and_not_the_module(model, x):
    apply, trainable, frozen, buffers = fs.functionalize(model)
    trainable = {name: leaf.requires_grad_() for name, leaf in shifted(trainable).items()}
    apply(trainable, frozen, buffers, x)[0].square().sum().backward()
    expected = gradients(loaded(model, fs.gather(trainable)), x, NAMES)
    assert_close({name: leaf.grad for name, leaf in trainable.items()}, expected)
    assert all(param.grad is None for param in model.parameters())


def test_vmap_of_grad_gives_each_examples_gradient(model, x):
    apply, trainable, frozen, buffers = fs.functionalize(model.eval())
    trainable = shifted(trainable)

    def loss(trainable, row):
        return apply(trainable, frozen, buffers, row[None])[0].square().sum()

    grads = vmap(grad(loss), in_dims=(None, 0))(trainable, x)
    twin = loaded(model, trainable)
    for i, row in enumerate(x):
        assert_close({name: grads[name][i] for name in grads}, gradients(twin, row[None], NAMES))


def test_vmap_runs_an_ensemble_whose_members_have_their_own_buffers(model, x):
    apply, trainable, frozen, buffers = fs.functionalize(model, trainable="block.*")
    members = [(shifted(trainable), shifted(buffers)) for _ in range(3)]
    trainables, all_buffers = torch.utils.data.default_collate(members)
    outputs, new = vmap(apply, in_dims=(0, None, 0, None))(trainables, frozen, all_buffers, x)
    for i, member in enumerate(members):
        twin = loaded(model, *member)
        assert_close(outputs[i], twin(x))
        assert_close({name: new[name][i] for name in new}, dict(twin.named_buffers()))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_jvp_equals_finite_differences(model, x, training):
    apply, trainable, frozen, buffers = fs.functionalize(model.train(training))
    tangent = {name: torch.randn_like(leaf) for name, leaf in trainable.items()}
    _, slope = jvp(lambda leaves: apply(leaves, frozen, buffers, x)[0], (trainable,), (tangent,))

    def at(distance):
        return loaded(model, {n: trainable[n] + distance * tangent[n] for n in trainable})(x)

    assert_close(slope, (at(1e-6) - at(-1e-6)) / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("fails", [False, True], ids=["returns", "raises"])
def test_apply_changes_neither_its_inputs_nor_the_module(model, x, fails):
    own = model.state_dict(keep_vars=True)
    values = fs.gather(own)
    apply, trainable, frozen, buffers = fs.functionalize(model, trainable="head.*")
    inputs = (shifted(trainable), shifted(frozen), buffers, x)
    before = fs.gather(inputs)

    if fails:
        with pytest.raises(TypeError):
            apply(*inputs, scale=None)  # The last operation, after BatchNorm has written.
    else:
        apply(*inputs)

    assert_identical(inputs, before)
    assert all(tensor is own[name] for name, tensor in model.state_dict(keep_vars=True).items())
    assert_identical(own, values)
    assert all(param.requires_grad for param in model.parameters())


def test_a_buffer_that_forward_reassigns_is_returned():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()), persistent=False)

        def forward(self, buffers):  # Named like an argument of `apply`.
            self.total = self.total + buffers

    model = Total()
    apply, *trees = fs.functionalize(model)
    assert (apply(*trees, buffers=2.0)[1]["total"], model.total) == (2, 0)


def test_apply_outlives_the_modules_own_weights(model, x):
    apply, *trees = fs.functionalize(model)
    expected = copy.deepcopy(model)(x)
    model.to("meta")
    assert_identical(apply(*trees, x)[0], expected)


def test_trees_with_a_missing_or_unknown_leaf_are_refused(model, x):
    apply, trainable, frozen, buffers = fs.functionalize(model, trainable="block.*")
    with pytest.raises(ValueError, match=r"unknown: head\.bias, stem\.bias, stem\.weight\."):
        apply(trainable, {}, buffers, x)
    with pytest.raises(ValueError, match=r"unknown: head\.weight\."):
        apply({**trainable, "head.weight": frozen["stem.weight"]}, frozen, buffers, x)


def test_checkpointing_is_refused_since_it_would_recompute_with_other_weights(model, x):
    model.head.forward = lambda x: checkpoint(nn.Linear.forward, model.head, x, use_reentrant=False)
    apply, trainable, frozen, buffers = fs.functionalize(model)
    trainable = {name: leaf.requires_grad_() for name, leaf in shifted(trainable).items()}
    with pytest.raises(RuntimeError, match=r"Turn checkpointing off, or use fs\.train_step"):
        apply(trainable, frozen, buffers, x)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("stem.*", ["stem.weight", "stem.bias"]),
        ("head.*", ["stem.weight", "head.bias"]),
        ("again.*", BLOCK),
        ("block.[01].b?as", ["block.0.bias", "block.1.bias"]),
        (["head.bias", "stem.bias", "stem.b*"], ["stem.bias", "head.bias"]),
        (("block.*",), BLOCK),
        ([], []),
        (lambda name, leaf: leaf.ndim == 2, ["stem.weight", "block.0.weight"]),
        (lambda name, leaf: name == "head.weight", ["stem.weight"]),
        (lambda name, leaf: False, []),
        (None, ["stem.weight", "stem.bias", "head.bias"]),
    ],
)
def test_selectors_split_the_leaves_in_the_modules_order(model, selector, expected):
    model.block.requires_grad_(False)  # Only `None` heeds this.
    _, trainable, frozen, _ = fs.functionalize(model, trainable=selector)
    assert list(trainable) == expected
    assert list(frozen) == [name for name in NAMES if name not in expected]


@pytest.mark.parametrize(
    ("selector", "advice"),
    [
        ("stem", r"'stem' matches no parameter.*'\*stem\*' matches stem\.weight, stem\.bias"),
        ("blok.*", r"'blok\.\*' matches no parameter\. Close names: block\.0\.weight"),
        ("Stem.*", r"Close names: stem\.weight"),
        (["stem.*", "haed.*"], r"'haed\.\*' matches no parameter\. Close names: head\."),
        ("xyz", r"The model has: stem\.weight"),
        ("*.running_mean", "matches no parameter"),
    ],
)
def test_a_glob_that_matches_nothing_gets_advice(model, selector, advice):
    with pytest.raises(ValueError, match=advice):
        fs.functionalize(model, trainable=selector)


def test_what_is_no_selector_is_refused(model):
    for wrong in (True, model.head, model.parameters(), [model.head.bias], ["head.*", 3]):
        with pytest.raises(TypeError, match="A selector is a glob"):
            fs.functionalize(model, trainable=wrong)


def test_an_integer_leaf_stays_frozen_and_cannot_be_selected(model):
    model.codes = nn.Parameter(torch.ones(2, dtype=torch.int8), requires_grad=False)
    assert list(fs.functionalize(model)[2]) == ["codes"]
    with pytest.raises(ValueError, match=r"cannot train: codes \(torch\.int8\)"):
        fs.functionalize(model, trainable="*")


def test_a_model_must_be_a_module_with_shapes(model):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        fs.functionalize(model.forward)
    with pytest.raises(ValueError, match="no shape yet: weight, bias"):
        fs.functionalize(nn.LazyLinear(2))
