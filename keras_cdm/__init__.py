"""Class-based regularizers for Keras 3."""

from keras_cdm import plots
from keras_cdm.attachment import attach, detach, with_labels
from keras_cdm.callbacks import CovarianceMonitor, FactorScheduler
from keras_cdm.comparison import Comparison, compare
from keras_cdm.head import fit_head
from keras_cdm.layers import (
    CDMRegularization,
    DeCovRegularization,
    EDMRegularization,
    LogDetCDMRegularization,
)
from keras_cdm.logit_layer import LogitVarianceRegularization
from keras_cdm.penalties import cdm_penalty, decov_penalty, edm_penalty, logdet_cdm_penalty
from keras_cdm.prototype_layer import PrototypeRegularization

__version__ = "0.2.0"

__all__ = [
    "CDMRegularization",
    "Comparison",
    "CovarianceMonitor",
    "DeCovRegularization",
    "EDMRegularization",
    "FactorScheduler",
    "LogDetCDMRegularization",
    "LogitVarianceRegularization",
    "PrototypeRegularization",
    "attach",
    "cdm_penalty",
    "compare",
    "decov_penalty",
    "detach",
    "edm_penalty",
    "fit_head",
    "logdet_cdm_penalty",
    "plots",
    "with_labels",
]
