"""Finds a model's head, its last layer with weights, and the features that enter it."""

import keras

from keras_cdm.attachment.sites.site import INPUT, NOISE, Site
from keras_cdm.attachment.sites.structure import Call, Structure


def find_heads(found: Structure, position: int, past_norms: bool = True) -> list[Call]:
    """The last calls with weights on the way to an output, but for a normalization after them."""

    def is_head(call: Call) -> bool:
        return call.has_kernel or bool(call.members) if past_norms else call.has_weights

    output = found.makers[position]
    heads = list(filter(is_head, output.upstream(is_head))) if output else []
    if heads or not found.traced:
        return heads
    # The model's own code made the output. Of the layers whose results no other layer took, those
    # with its number of classes can have led to it.
    calls = [x for x in found.calls if is_head(x) and not isinstance(x.layer, keras.Model)]
    taken = {x for call in calls for parent in call.parents for x in parent.upstream(is_head)}
    ends = [call for call in calls if call not in taken]
    if heads := [call for call in ends if call.shape[-1] == found.width(position)]:
        return heads
    raise _no_single_head([call.layer.name for call in ends])


def before_head(heads: list[Call]) -> Site:
    """What enters the head, as it would be without Dropout."""
    if len({id(head.layer) for head in heads}) != 1:
        raise _no_single_head([head.layer.name + INPUT for head in heads])
    if len(heads) > 1:  # one head, on several towers
        layer, makers = heads[0].layer, tuple(x for head in heads for x in head.parents[:1])
        return Site(layer.name + INPUT, layer, entering=True, makers=makers, heads=tuple(heads))

    # Go back to the earliest Dropout that only weightless layers follow. Read what enters it, and
    # apply those layers again.
    chain = list(heads)
    while len(chain[-1].parents) == 1 and _can_repeat(chain[-1].parents[0]):
        chain.append(chain[-1].parents[0])
    while len(chain) > 1 and not isinstance(chain[-1].layer, NOISE):
        chain.pop()
    first = chain[-1]
    then = tuple(call.layer for call in chain[:0:-1] if not isinstance(call.layer, NOISE))
    last = then[-1] if then else next((parent.layer for parent in first.parents), None)
    return Site(
        last.name if isinstance(last, keras.Layer) else first.layer.name + INPUT,
        first.layer,
        entering=True,
        number=first.number,
        then=then,
        makers=tuple(first.parents[:1]),
        heads=tuple(heads),
    )


def _can_repeat(call: Call) -> bool:
    """Whether it is one of Keras's own weightless layers of one input."""
    module = type(call.layer).__module__
    simple = module.startswith("keras.") and ".layers." in module and ".merging." not in module
    return simple and not call.has_weights or isinstance(call.layer, NOISE)


def _no_single_head(candidates: list[str]) -> ValueError:
    return ValueError(
        "Expected one last layer with weights, to penalise what enters it. Received: the "
        f"candidates {sorted(set(candidates))}. Name the sites: "
        "`attach(model, {site: regularizer})`."
    )
