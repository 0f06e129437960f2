"""The equations as pure functions, one to a file, and the batch preparation that they share."""

from keras_cdm.penalties.cdm import cdm_penalty
from keras_cdm.penalties.decov import decov_penalty, edm_penalty
from keras_cdm.penalties.logdet import logdet_cdm_penalty

__all__ = ["cdm_penalty", "decov_penalty", "edm_penalty", "logdet_cdm_penalty"]
