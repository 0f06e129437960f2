"""Cuts a model into convolutional or sequence blocks, to find its middle."""

import math
from typing import NamedTuple

from keras import layers

from keras_cdm.attachment.sites.site import NOISE
from keras_cdm.attachment.sites.structure import Call


class Block(NamedTuple):
    end: Call  # every path from the input to the head passes through its output
    readers: list[Call]  # the calls that take that output
    trainable: bool
    first: bool  # whether it holds one layer with weights, which takes the model's input
    last: bool  # whether nothing but pooling and the like follows before the head


def has_blocks(head: Call) -> bool:
    """Whether the model is more than dense layers, embeddings and normalization."""
    calls = _features(head)
    return any(_on_maps(call) and not isinstance(call.layer, layers.Dense) for call in calls)


def find(head: Call) -> list[Block]:
    """The blocks before the head, in order. Each takes in the norm and activation after it."""
    parents = _features(head)
    position = {call: index for index, call in enumerate(parents)}
    # A call cannot end a block if a shortcut, or another input's path, goes around it.
    bypassed = {
        index
        for call, sources in parents.items()
        for index in range(min(map(position.__getitem__, sources), default=-1) + 1, position[call])
    }
    kernels, all_kernels = 0, sum(call.has_kernel for call in parents)
    blocks: list[Block] = []
    since_last_end: list[Call] = []
    for index, call in enumerate(parents):
        since_last_end.append(call)
        kernels += call.has_kernel
        if index in bypassed:
            continue
        readers = [other for other, sources in parents.items() if call in sources]
        if weighted := list(filter(_on_maps, since_last_end)):
            trainable = any(w.trainable for each in weighted for w in each.layer.weights)
            blocks.append(Block(call, readers, trainable, kernels == 1, kernels == all_kernels))
        elif blocks and _finishes(blocks[-1], since_last_end):
            blocks[-1] = blocks[-1]._replace(end=call, readers=readers)
        since_last_end = []
    return blocks


def has_a_row_per_sample(block: Block, head: Call) -> bool:
    """False where frames or views are folded into the batch, and unfolded later."""
    reshapes = [call for call in head.upstream() if type(call.layer).__name__ == "Reshape"]
    unfolded = any(
        0 < _row_size(call.parents[0]) < _row_size(call)
        for call in reshapes
        if call.order > block.end.order
    )
    return not unfolded and len({block.end.shape[0], head.shape[0]} - {None}) < 2


def _row_size(call: Call) -> int:
    return math.prod(size or 0 for size in call.shape[1:])


def from_depth(blocks: list[Block], depth: float) -> list[Block]:
    """The block at a share of the depth, and those after it.

    Depth counts the trainable blocks, or all if none is, as users attach and then unfreeze.
    """
    counted = [block for block in blocks if block.trainable] or blocks
    return counted[math.ceil(depth * len(counted)) - 1 :]


def _finishes(block: Block, calls: list[Call]) -> bool:
    """Whether these calls are just the normalization or the activation after the block."""
    return (
        block.end in calls[0].sources
        and calls[-1].shape[1:] == block.end.shape[1:]
        and not any(call.has_kernel or isinstance(call.layer, NOISE) for call in calls)
    )


def _on_maps(call: Call) -> bool:
    """Whether it applies a kernel to a feature map or a sequence."""
    return call.has_kernel and any(len(source.shape) > 2 for source in call.sources[:1])


def _features(head: Call) -> dict[Call, list[Call]]:
    """The calls that lead from a layer with weights to the head, in order, with their sources.

    That leaves out masks, which are boolean or come straight from an input. A stack of blocks is
    replaced by its members.
    """
    upstream = head.upstream(lambda call: call.gives_mask, guessing=True)
    calls = [call for call in upstream if call is not head and not call.gives_mask]
    features: dict[Call, list[Call]] = {}
    for call in sorted(calls, key=lambda call: call.order):
        for member in call.members:
            features[member] = [source for source in member.sources if source in features]
        sources = call.members[-1:] or [source for source in call.sources if source in features]
        if sources or call.has_kernel:
            features[call] = sources
    return features
