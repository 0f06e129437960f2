"""Paired training runs that tell whether a method helps on the user's own data."""

from keras_cdm.comparison.methods import scale_rate, smooth
from keras_cdm.comparison.report import Comparison
from keras_cdm.comparison.study import compare

__all__ = ["Comparison", "compare", "scale_rate", "smooth"]
