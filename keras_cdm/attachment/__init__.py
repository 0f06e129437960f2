"""Adds the layers to a model that exists already, and fits its head.

A model goes through `attach` one way:

1. `sites/` finds where the penalties act, once, from the model's structure.
2. `reading` collects the activations at those sites, in each call of the model.
3. `trainer` hands them to the layers, with the labels that `target` picks from `fit`'s data.
"""

from keras_cdm.attachment.attaching import attach, with_labels
from keras_cdm.attachment.detaching import detach
from keras_cdm.attachment.head import fit_head
from keras_cdm.attachment.trainer import AttachedModel

__all__ = ["AttachedModel", "attach", "detach", "fit_head", "with_labels"]
