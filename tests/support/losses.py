"""Losses as people write them. Each takes a classifier's logits over tokens, and the batch."""

import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers.trainer_pt_utils import LabelSmoother

BETA, CLASSES = 0.25, 4
CONFIG = types.SimpleNamespace(scale=0.5, rows=8)


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, CLASSES))


def padded(rows=8, seed=0, even=False):
    """The last row has no label at all, unless the padding is `even`."""
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(rows, 5, width, generator=generator) for width in (3, CLASSES))
    lengths = torch.tensor([3] * rows if even else [*(5, 4, 1, 2, 5, 1, 3)[: rows - 1], 0])
    mask = torch.arange(5) < lengths[:, None]
    labels = torch.randint(CLASSES, (rows, 5), generator=generator).masked_fill(~mask, -100)
    weights = torch.rand(rows, generator=generator) * (not even) + 0.1
    return {"x": x, "y": y, "labels": labels, "mask": mask, "w": weights}


def tokens(out, batch, **options):
    return F.cross_entropy(out.flatten(0, 1), batch["labels"].flatten(), **options)


def errors(out, batch):
    return (out - batch["y"]).square().sum(-1)


def penalty(model):
    return sum(param.square().sum() for param in model.parameters())


def in_place(model, out, batch):
    loss = errors(out, batch).sum()
    loss += F.mse_loss(out, batch["y"])
    loss *= BETA
    return loss


def accumulated(model, out, batch):
    total = torch.tensor(0.0, device=out.device)
    for row, target in zip(out, batch["y"], strict=True):
        total += (row - target).square().sum()
    return total


def filled(model, out, batch):
    losses = out.new_zeros(len(out))
    for number, row in enumerate(out):
        losses[number] = F.cross_entropy(row, batch["labels"][number].clamp(min=0))
    return losses.mean()


def each_example(out, batch):
    masks = batch["mask"] | (torch.arange(5, device=out.device) == 0)
    return [row[mask].mean() for row, mask in zip(errors(out, batch), masks, strict=True)]


def class_weights(out):
    return torch.arange(1.0, CLASSES + 1, device=out.device)


# These need no branch on a value, so they can be compiled and captured.
STATIC = {
    "tokens": lambda m, out, b: tokens(out, b),
    "tokens, scaled": lambda m, out, b: tokens(out, b, label_smoothing=0.1).mean() / 4,
    "tokens, as a module": lambda m, out, b: nn.NLLLoss()(out.log_softmax(-1).mT, b["labels"]),
    "class weights": lambda m, out, b: tokens(out, b, weight=class_weights(out)),
    "tokens and a penalty": lambda m, out, b: tokens(out, b) + 0.01 * penalty(m),
    "two heads": lambda m, out, b: (tokens(out, b) + tokens(out.tanh(), b)) / 2,
    "a stack of heads": lambda m, out, b: torch.stack([tokens(out, b), tokens(-out, b)]).sum(),
    "masked": lambda m, out, b: (errors(out, b) * b["mask"]).sum() / b["mask"].sum().clamp(min=1),
    "masked, with eps": lambda m, out, b: (
        tokens(out, b, reduction="sum") / (b["mask"].float().sum() + 1e-8)
    ),
    "weighted": lambda m, out, b: torch.dot(errors(out, b).mean(1), b["w"]) / b["w"].sum(),
    "normalised weights": lambda m, out, b: (
        errors(out, b).mean(1) * (b["w"] / b["w"].sum())
    ).sum(),
    "weights of mean 1": lambda m, out, b: (errors(out, b).mean(1) * b["w"] / b["w"].mean()).mean(),
    "a ratio of means": lambda m, out, b: (errors(out, b).mean(1) * b["w"]).mean() / b["w"].mean(),
    "weighted mse": lambda m, out, b: F.mse_loss(out, b["y"], weight=b["y"].abs()),
    "weighted l1": lambda m, out, b: F.l1_loss(out, b["y"], weight=b["y"].abs()),
    "sum": lambda m, out, b: F.mse_loss(out, b["y"], reduction="sum"),
    "half a sum": lambda m, out, b: 0.5 * errors(out, b).view(len(out), -1).sum(),
    "a sum over 2": lambda m, out, b: -errors(out, b).sum() / 2,
    "a sum by settings": lambda m, out, b: BETA * errors(out, b).sum() * CONFIG.scale / CONFIG.rows,
    "a sum of rows' means": lambda m, out, b: errors(out, b).mean(1).sum(0),
    "a mean of columns' sums": lambda m, out, b: errors(out, b).sum(0).mean(),
    "a mean times its size": lambda m, out, b: errors(out, b).mean() * len(out),
    "a squared norm": lambda m, out, b: (out - b["y"]).norm() ** 2,
    "a sum and a penalty": lambda m, out, b: errors(out, b).sum() + penalty(m),
    "a mean and a sum": lambda m, out, b: F.mse_loss(out, b["y"]) - BETA * out.abs().sum(),
    "in place": in_place,
    "accumulated": accumulated,
    "mean": lambda m, out, b: F.mse_loss(out, b["y"]),
    "a mean and a penalty": lambda m, out, b: errors(out, b).mean() + 0.01 * penalty(m),
    "a mean of rows' sums": lambda m, out, b: errors(out, b).sum(1).mean(),
    "a sum of columns' means": lambda m, out, b: errors(out, b).mean(0).sum(),
    "time first": lambda m, out, b: errors(out, b).T.mean(1).sum(),
    "a sum over len": lambda m, out, b: 0.5 * errors(out, b).sum() / len(out),
    "a sum over sizes": lambda m, out, b: errors(out, b).sum() / out.shape[1] / out.size(0),
    "a sum over numel": lambda m, out, b: errors(out, b).sum() / out.numel(),
    "a sum times a reciprocal": lambda m, out, b: 1 / (2 * len(out)) * errors(out, b).sum() / 7,
    "a sum times a share": lambda m, out, b: 0.3 / len(out) * errors(out, b).sum(),
    "divided first": lambda m, out, b: (errors(out, b) / len(out)).sum(),
    "a sum over a tensor": lambda m, out, b: errors(out, b).sum() / torch.ones_like(b["w"]).sum(),
    "batchmean": lambda m, out, b: F.kl_div(
        out.log_softmax(-1), b["y"].softmax(-1), reduction="batchmean"
    ),
    "a sum that counts for nothing": lambda m, out, b: errors(out, b).mean() + 0 * out.sum(),
    "filled": filled,
}

DYNAMIC = {
    "selected": lambda m, out, b: errors(out, b)[b["mask"]].mean(),
    "selected first": lambda m, out, b: F.mse_loss(out[b["mask"]], b["y"][b["mask"]]),
    "a count that is read": lambda m, out, b: (
        tokens(out, b, reduction="sum") / b["mask"].sum().item()
        if b["mask"].any()
        else tokens(out, b)
    ),
    "a count in max": lambda m, out, b: (
        tokens(out, b, reduction="sum") / torch.maximum(b["mask"].sum(), torch.tensor(1))
    ),
    "nanmean": lambda m, out, b: out[..., 0].masked_fill(~b["mask"], torch.nan).nanmean(),
    "joined": lambda m, out, b: torch.cat(
        [row[: int(n)] for row, n in zip(errors(out, b), b["mask"].sum(1), strict=True)]
    ).mean(),
    "a stack of examples": lambda m, out, b: torch.stack(each_example(out, b)).mean(),
    "a loop over examples": lambda m, out, b: sum(each_example(out, b)) / len(out),
    "roots of examples": lambda m, out, b: torch.stack(
        [each.sqrt() for each in each_example(out, b)]
    ).mean(),
}

# One weight serves their terms only while all rows have as many labels.
MIXED = {
    "tokens and examples": lambda m, out, b: tokens(out, b) + F.mse_loss(out, b["y"]),
    "tokens and a sum": lambda m, out, b: tokens(out, b) + BETA * errors(out, b).sum(),
    "two masks": lambda m, out, b: (
        tokens(out, b) + (out[..., 0] * ~b["mask"]).sum() / (~b["mask"]).sum()
    ),
}

NONLINEAR = {
    "sqrt": lambda m, out, b: F.mse_loss(out, b["y"]).sqrt(),
    "norm": lambda m, out, b: (out - b["y"]).norm(),
    "max": lambda m, out, b: errors(out, b).max() + out.mean(),
    "div": lambda m, out, b: 1 - (out * b["y"]).sum() / (out.abs().sum() + 1),
    "abs": lambda m, out, b: (out.mean() - 0.5).abs(),
    "mul": lambda m, out, b: out.mean() * errors(out, b).mean(),
}


def loss_fn(name):
    of_logits = (STATIC | DYNAMIC | MIXED | NONLINEAR)[name]
    return lambda model, batch: of_logits(model, model(batch["x"]), batch)


def of_rows(batch):
    return len(batch["x"])


def counted_in_a_loop(model, out, batch):
    total, count = 0, 0
    for row, labels in zip(out, batch["labels"].clamp(min=0), strict=True):
        total, count = total + F.cross_entropy(row, labels), count + 1
    return total / count


def terms_in_a_vector(model, out, batch):
    terms = out.new_zeros(2)
    terms[0], terms[1] = tokens(out, batch), tokens(-out, batch)
    return terms.sum()


def annealed(model, out, batch):
    beta = min(1.0, CONFIG.rows / 32)
    return errors(out, batch).view(out.shape[0], -1).sum() * beta


# At some number of rows, a number or a dimension of each of these is that number by chance.
DYNAMIC |= {
    "twice a mean": lambda m, out, b: 2 * errors(out, b).view(out.shape[0], -1).mean(),
    "a mean times its width": lambda m, out, b: errors(out, b).mean() * out.shape[2],
    "a sum over numpy's size": lambda m, out, b: errors(out, b).sum() / np.prod(out.shape),
    "a sum over a float": lambda m, out, b: (out**2).sum() / float(len(out)),
    "a sum over a helper's size": lambda m, out, b: out.pow(2).sum() / of_rows(b),
    "a sum over 2, beside len": lambda m, out, b: out.view(len(out), -1).pow(2).sum() / 2,
    "twin critics": lambda m, out, b: torch.stack([out[:, 0, 0], out[:, 1, 0]]).mean(1).sum(),
    "squeezed": lambda m, out, b: out[:, 0].squeeze().square().sum(-1).mean(),
    "smoothed labels": lambda m, out, b: LabelSmoother()({"logits": out}, b["labels"]),
    "counted in a loop": counted_in_a_loop,
    "terms in a vector": terms_in_a_vector,
    "annealed": annealed,
}
