"""Image files as they really come give the same pixels as clean ones, or an error that says why."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.helpers import once
from tests.images.helpers import assert_same, contents, picture, write


@once
@pytest.mark.parametrize("suffix", [".JPG", ".webp", ".tiff", ".bmp", ".HEIC"])
def test_other_formats_and_photos_taken_sideways(suffix, tmp_path):
    root = write(tmp_path / "photos")
    for path in (root / "train").iterdir():
        image, exif = Image.open(path), Image.Exif()
        if suffix != ".bmp":
            image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
        image.save(path.with_suffix(suffix), quality=100, exif=exif.tobytes())
        path.unlink()
    assert_same(root, tmp_path, tolerance=8)


@once
@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_every_mode_becomes_rgb(mode, tmp_path):
    grey = Image.new(mode, (9, 9), 102 * 257) if mode == "I;16" else Image.new("L", (9, 9), 102)
    for path in write(tmp_path).glob("train/*"):
        grey.convert(mode).save(path, "TIFF")
    (x, y, *_), _ = contents(tmp_path)
    assert (x[y == 1] == 102).all()


@once
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_ground_shows(mode, ink, ground, tmp_path):
    drawn = np.eye(16, dtype="uint8")
    if mode == "P":
        image = Image.fromarray(drawn)
        image.putpalette([ink] * 6)
        image.info["transparency"] = 0
    else:
        image = Image.new(mode[:-1], (16, 16), (ink,) * (len(mode) - 1))
        image.putalpha(Image.fromarray(255 * drawn))
    for path in write(tmp_path).glob("train/*"):
        image.save(path)
    (x, y, *_), _ = contents(tmp_path)
    assert (x[y == 1] == np.where(drawn, ink, ground)[..., None]).all()


RAMP = np.arange(256).reshape(16, 16) / 255


def write_tiffs(root, *arrays):
    for label, values in enumerate(arrays):
        (root / str(label)).mkdir()
        for index in range(2):
            Image.fromarray(values).save(root / str(label) / f"{index}.tif")
    return root


@once
@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_16_bits_keep_their_relative_brightness(dtype, tmp_path):
    write_tiffs(tmp_path, *((RAMP * 65535 * share).astype(dtype) for share in (1, 0.25, 0)))
    (_, _, x, _), _ = contents(tmp_path)
    np.testing.assert_allclose(x[..., 0], [255 * RAMP, 255 * RAMP / 4, 0 * RAMP], atol=1.5)


@once
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (RAMP.astype("f4"), "1/0.tif: its values run from 0 to 1,.*8 bits"),
        ((RAMP * 70000).astype("i4"), "1/0.tif: its values run from 0 to 70000"),
        ((RAMP * 4095).astype("u2"), "1/0.tif: its values run from 0 to 4095"),
        # Pillow keeps the high byte of 16-bit colour, so this is what 12 bits leave.
        (np.full((4, 4, 3), 15, "u1"), "Every image is nearly black"),
    ],
)
def test_images_that_would_be_black_are_refused(values, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        contents(write_tiffs(tmp_path, values, values))


@once
@pytest.mark.parametrize("side", [19, 31, 63])
def test_the_finest_stripes_alias_little_more_than_in_pillow(side, tmp_path):
    stripes = np.tile(np.arange(side, dtype="uint8") % 2 * 250, (9, 1))
    (_, _, x, _), _ = contents(write_tiffs(tmp_path, stripes, stripes.T))
    pillow = np.asarray(Image.fromarray(stripes).resize((16, 16), Image.Resampling.BILINEAR))
    remaining = max(x[0, :, 1:-1].std(), x[1, 1:-1].std())
    assert remaining < pillow[:, 1:-1].std() + stripes.std() / 10


@once
def test_fine_detail_does_not_alias(tmp_path):
    stripes = np.tile(np.array([0, 0, 0, 0, 250], "uint8"), (80, 16))
    (x, *_), _ = contents(write_tiffs(tmp_path, stripes, stripes.T))
    assert (x == 50).all()


@once
@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
def test_200_megapixels_are_read_and_the_limit_is_stated(tmp_path):
    root, limit = write(tmp_path, count=1), Image.MAX_IMAGE_PIXELS
    Image.new("L", (16320, 12240), 102).save(path := root / "train" / "large.jpg")
    (x, _, held_x, _), _ = contents(root)
    assert sum((image == 102).all() for image in (*x, *held_x)) == 1
    sides = (12240).to_bytes(2) + (16320).to_bytes(2)
    path.write_bytes(path.read_bytes().replace(sides, (40000).to_bytes(2) * 2, 1))
    with pytest.raises(ValueError, match="large.jpg.*limit of 1000000000 pixels"):
        contents(root)
    assert limit == Image.MAX_IMAGE_PIXELS < 2e8


@once
def test_broken_images_are_named(tmp_path):
    root = write(tmp_path, count=20)
    (root / "train" / "empty.jpg").touch()
    (root / "café" / "cut.png").write_bytes((root / "café" / "0.png").read_bytes()[:-40])
    picture(0, 0).save(photo := io.BytesIO(), "JPEG")
    (root / "café" / "cut.jpg").write_bytes(photo.getvalue()[:-40])
    (root / "café" / "gone.png").symlink_to("nowhere.png")
    with pytest.raises(ValueError) as error:
        contents(root)
    assert all(x in str(error.value) for x in ["empty.jpg", "cut.png", "cut.jpg", "gone.png"])
