"""Turns one image file into a square of 8-bit RGB pixels, as a viewer would show it."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

pillow_heif.register_heif_opener()
_SUFFIXES = {
    suffix
    for suffix, form in Image.registered_extensions().items()
    if Image.MIME.get(form, "").startswith("image/")
}
# Pillow tries the formats in turn, and some are slow to say no, so the common ones go first.
_FORMATS = sorted(Image.ID, key=lambda form: form not in ("JPEG", "PNG"))
_MAX_PIXELS = 1_000_000_000  # the largest multi-shot photos have about 400 million


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _SUFFIXES


@contextmanager
def large_photos() -> Iterator[None]:
    """Pillow refuses images of twice its global limit, which is below a phone's 200 megapixels."""
    limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = limit and max(limit, _MAX_PIXELS // 2)
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def decode(path: str, size: int) -> np.ndarray:
    # One read, as threads trade Python's lock at each of the many that Pillow would make.
    with open(path, "rb", buffering=0) as file:
        image: Image.Image = Image.open(io.BytesIO(file.read()), formats=_FORMATS)
    image.draft("RGB", (size, size))  # a large JPEG decodes at a fraction of its size
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these integers and floats
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = _on_plain_ground(image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=1))


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Only 16 bits say which value is white, and only if the image does not use just 12."""
    values = np.asarray(image)
    if not image.mode.startswith("I;16") or 0 < values.max() < 2**12:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and it does not say which "
            "is white. Scale all such images to 8 bits in the same way"
        )
    return Image.fromarray((values >> 8).astype("uint8"))


def _on_plain_ground(image: Image.Image) -> Image.Image:
    """The image on white, or on black if its ink is too pale to show on white."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < 240:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
