"""Layers that add a penalty to the loss and pass their activations through."""

from keras_cdm.layers.base import Regularization
from keras_cdm.layers.cdm import CDMRegularization
from keras_cdm.layers.decov import DeCovRegularization, EDMRegularization
from keras_cdm.layers.logdet import LogDetCDMRegularization
from keras_cdm.layers.logit_variance import LogitVarianceRegularization
from keras_cdm.layers.prototypes import PrototypeRegularization

__all__ = [
    "CDMRegularization",
    "DeCovRegularization",
    "EDMRegularization",
    "LogDetCDMRegularization",
    "LogitVarianceRegularization",
    "PrototypeRegularization",
    "Regularization",
]
