"""Comparing runs in 16 bits, where single elements are too noisy to compare."""

import torch

import funcshard as fs


def update_error(state, plain, start):
    """How far the state is from the plain run, over how far that run has moved from `start`."""

    def distance(tree):
        gaps = [tree[name].to(p.device) - p.detach() for name, p in plain.params.items()]
        return torch.cat([gap.flatten() for gap in gaps]).norm()

    return (distance(fs.gather(state.trainable)) / distance(start)).item()
