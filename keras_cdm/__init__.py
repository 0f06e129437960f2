"""Class-based regularizers for Keras 3."""

from keras_cdm import plots
from keras_cdm.attachment import attach, detach, fit_head, with_labels
from keras_cdm.callbacks import CovarianceMonitor, FactorScheduler
from keras_cdm.comparison import Comparison, compare
from keras_cdm.layers import (
    CDMRegularization,
    DeCovRegularization,
    EDMRegularization,
    LogDetCDMRegularization,
    LogitVarianceRegularization,
    PrototypeRegularization,
)
from keras_cdm.penalties import cdm_penalty, decov_penalty, edm_penalty, logdet_cdm_penalty

__version__ = "0.3.0"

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
