"""Models and expected losses for the tests of the default."""

import keras

from tests import reference
from tests.helpers import to_numpy
from tests.models import (
    LABELS,
    X,
)


def stack(*parts, shape=(6,)):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *parts])


def second_loss(trainer, x=X, labels=LABELS):
    """The first call only fills the layers' state."""
    for _ in range(2):
        trainer(x, labels=labels, training=True)
    return sum(map(to_numpy, trainer.losses))


def logit_loss(logits, labels=LABELS, sigmoid=False):
    z = to_numpy(logits)
    return 0.4 * reference.logit_variance(z, labels, [(z, labels, None)], sigmoid=sigmoid)
