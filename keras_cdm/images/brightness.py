"""Puts images of more than 8 bits on one scale, and refuses those that would come out black."""

import numpy as np

from keras_cdm.images.report import brief, show

_NEARLY_BLACK = 16  # of 255; 12 bits read as 16 stay below it


def share_scale(pixels: np.ndarray, peaks: np.ndarray, paths: list[str]) -> None:
    """Undo each image's stretch to its own peak, in place, as brightness may tell classes apart."""
    # White is 1, or the top of an even number of bits, as sensors have.
    bits = round(peaks.max()).bit_length()
    white = max(1 if bits <= 1 else 2 ** (bits + bits % 2) - 1, peaks.max())
    rows = np.flatnonzero(peaks)
    if dark := [paths[row] for row in rows if 255 * peaks[row] / white < _NEARLY_BLACK]:
        message = (
            f"These images are nearly black in the range 0 to {white:,.0f}, which "
            f"'{paths[peaks.argmax()]}' needs: {brief(dark)}."
        )
        if len(dark) > len(rows) / 20:  # a few dark frames are normal, but many mean mixed ranges
            raise ValueError(f"{message} Save the images with 8 bits.")
        show(message)
    for row in rows:
        pixels[row] = np.rint(pixels[row] * (peaks[row] / white))


def refuse_if_all_black(pixels: np.ndarray, paths: list[str]) -> None:
    if all(image.max() < _NEARLY_BLACK for image in pixels):
        raise ValueError(
            f"Every image is nearly black, as '{paths[0]}' is. If they store 12 bits of colour "
            "in 16, or only 0 and 1, save them with the full range of 8 bits."
        )
