"""Adds the layers to a model that exists already, and fits its head."""

from keras_cdm.attachment.attaching import attach, detach, with_labels
from keras_cdm.attachment.head import fit_head
from keras_cdm.attachment.trainer import AttachedModel

__all__ = ["AttachedModel", "attach", "detach", "fit_head", "with_labels"]
