"""Batches of labelled images for fine-tuning. It needs the `vision` extra."""

import errno
import functools
import io
import math
import os
import re
import shutil
import sys
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

_INSTALL = "install the `vision` extra: pip install 'keras-cdm[vision]'"
try:
    import pillow_heif
    from PIL import Image, ImageOps
except ModuleNotFoundError as error:
    message = f"keras_cdm.images needs {error.name}, so {_INSTALL}"
    raise ModuleNotFoundError(message, name=error.name) from error

pillow_heif.register_heif_opener()
_SUFFIXES = {
    suffix
    for suffix, form in Image.registered_extensions().items()
    if Image.MIME.get(form, "").startswith("image/")
}
_TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "test", "testing")
_SYSTEM_FOLDERS = {
    *("__macosx", "$recycle.bin", "system volume information"),
    *("@eadir", "#recycle", "lost+found"),
}
_MAX_PIXELS = 1_000_000_000  # the largest multi-shot photos have about 400 million
_NEARLY_BLACK = 16  # of 255; 12 bits read as 16 stay below it

# The images in each folder, by the parts of its path.
Tree = dict[tuple[str, ...], list[str]]
Classes = dict[str, list[str]]


def load(source: str | os.PathLike, size: int, batch_size: int) -> tuple[Any, Any, list[str]]:
    """Return training and validation batches of `uint8` RGB images with ids, and the class names.

    The batches are `tf.data` datasets, which every backend and keras-hub's tasks take. A folder's
    images are decoded once, now, into a temporary file of 3·size² bytes each. Prints what it read.

    Args:
        source: A tensorflow-datasets name, or a folder of class folders, which may stand under
            splits with names like `train` and `val`. With no such split, a tenth of the images
            is held out.
        size: The side of the square to which each image is resized.
        batch_size: The number of images in a batch.
    """
    if min(size, batch_size) < 1:
        raise ValueError(f"Expected positive sizes. Received: {size=}, {batch_size=}")
    root = os.path.expanduser(source)
    if os.path.isfile(root):
        raise NotADirectoryError(f"'{root}' is a file, not a folder. If an archive, unpack it.")
    if not os.path.isdir(root):
        return _from_tfds(root, size, batch_size)

    files = dict(_walk(os.path.realpath(root)))
    tree = {parts: [x for x in paths if _is_image(x)] for parts, paths in files.items()}
    splits = _splits(tree, root)
    train, held_out = _counted_once(*splits)
    if not held_out:
        train, held_out = _hold_out(train)
    names = sorted(train)
    if len(names) < 2 or not held_out:
        raise ValueError(
            f"Expected two or more class folders of several images in '{root}'. Received: {names}"
        )
    if unknown := sorted(set(held_out) - set(names)):
        raise ValueError(f"These validation classes have no training images: {unknown}")

    paths = [path for part in (train, held_out) for name in names for path in part.get(name, [])]
    counts = [[len(part.get(name, [])) for name in names] for part in (train, held_out)]
    pixels, count = _decode_all(paths, size), sum(counts[0])
    _show_classes(os.path.commonpath(paths[:count]), names, counts[0], len(paths) - count)
    _show_folders(files, set(paths), splits[0])
    ids = [np.repeat(np.arange(len(names), dtype="int32"), each) for each in counts]
    training = _batches(pixels[:count], ids[0], batch_size, shuffle=True)
    return training, _batches(pixels[count:], ids[1], batch_size, shuffle=False), names


def _walk(
    folder: str, parts: tuple[str, ...] = (), above: tuple[Path, ...] = ()
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each folder's files, without hidden ones. Links are followed, unless they lead back up."""
    real = Path(folder).resolve()
    if any(each.is_relative_to(real) for each in above):
        return
    names = sorted(
        x for x in os.listdir(folder) if x[0] != "." and x.lower() not in _SYSTEM_FOLDERS
    )
    folders = [name for name in names if os.path.isdir(os.path.join(folder, name))]
    yield parts, [os.path.join(folder, name) for name in sorted({*names} - {*folders})]
    for name in folders:
        yield from _walk(os.path.join(folder, name), (*parts, name), (*above, real))


def _is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _SUFFIXES


def _subfolders(tree: Tree) -> dict[str, Tree]:
    """Those that hold images, looking through lone folders such as an archive's own."""
    found: dict[str, Tree] = {}
    for parts, paths in tree.items():
        if parts and paths:
            name = unicodedata.normalize("NFC", parts[0])  # a Mac spells accents in its own way
            found.setdefault(name, {}).setdefault(parts[1:], []).extend(paths)
    return (_subfolders(*found.values()) if len(found) == 1 else None) or found


def _named(names: Collection[str], words: tuple[str, ...]) -> list[str]:
    """The names that are one of the words, in their order. Failing that, like `seg_train`."""
    exact = [name for word in words for name in names if name.lower() == word]
    return exact or [
        name
        for word in words
        for name in names
        for part in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)
        if part.lower() in (word, f"{word}set", f"{word}data")
    ]


def _splits(tree: Tree, root: str) -> tuple[Classes, Classes]:
    """The training classes, and the validation classes if the folder has its own."""
    train = _subfolders(tree)
    held_out: dict[str, Tree] = {}
    # A split holds several folders, which tells it from a class of vehicles called "train".
    nested = {name: inner for name in train if len(inner := _subfolders(train[name])) > 1}
    holders = Counter(name for inner in nested.values() for name in inner)
    alike = [x for x in nested if 2 * sum(holders[name] > 1 for name in nested[x]) > len(nested[x])]
    if len(training := _named(nested, _TRAINING)) == 1:
        train = nested.pop(training[0])
        held_out = next((nested[name] for name in _named(nested, _VALIDATION)), {})
    elif unclear := alike or training:
        raise ValueError(
            f"These folders in '{root}' look like splits, by their subfolders: {_brief(unclear)}. "
            "Pass the one to train on, or name them `train` and `val`. If they are classes, move "
            "their images out of the subfolders."
        )
    for names in (train, *map(_subfolders, train.values())):
        found = [{x for x in names if _named([x], words)} for words in (_TRAINING, _VALIDATION)]
        if all(found) and 2 * len(found[0] | found[1]) > len(names):
            raise ValueError(
                f"Expected two or more class folders in '{root}', or in its training split. "
                f"Received splits in their place: {_brief(names)}. Pass the folder that holds "
                "the class folders."
            )
    return _merged(train), _merged(held_out)


def _merged(classes: dict[str, Tree]) -> Classes:
    return {name: [x for paths in tree.values() for x in paths] for name, tree in classes.items()}


def _counted_once(*splits: Classes) -> Iterator[Classes]:
    """Keep one path to each file: in the earlier split, and there the one through fewest links."""

    @functools.cache  # `realpath` on every file would look at each folder above it again
    def resolve(path: str) -> tuple[int, str]:
        folder, name = os.path.split(path)
        links, real = resolve(folder) if name else (0, folder)
        if os.path.islink(path):
            return links + 1, os.path.realpath(path)
        return links, os.path.join(real, name)

    first: dict[str, str] = {}
    for classes in splits:
        for path in sorted((x for paths in classes.values() for x in paths), key=resolve):
            first.setdefault(resolve(path)[1], path)
        kept = {name: [x for x in classes[name] if first[resolve(x)[1]] == x] for name in classes}
        yield {name: paths for name, paths in kept.items() if paths}


def _hold_out(classes: Classes) -> tuple[Classes, Classes]:
    """A tenth of each class, rounded up, but never its only image."""
    train, held_out, random = {}, {}, np.random.default_rng(0)
    for name, paths in classes.items():
        paths = [paths[index] for index in random.permutation(len(paths))]
        kept = max(1, len(paths) * 9 // 10)
        train[name], held_out[name] = paths[:kept], paths[kept:]
    return train, {name: paths for name, paths in held_out.items() if paths}


def _brief(items: Iterable[str]) -> str:
    shown = list(items)
    if len(shown) > 12:
        shown[5:-5] = [f"... {len(shown) - 10:,} more ..."]
    return ", ".join(shown)


def _counted(counts: Counter[str]) -> str:
    return _brief(f"{name} ({count:,})" for name, count in counts.most_common())


def _show(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # which may lack a letter of a folder's name
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def _show_classes(source: str, names: list[str], counts: list[int], held_out: int) -> None:
    _show(f"Read {sum(counts):,} training images from '{source}', and {held_out:,} to validate.")
    _show(f"{len(names):,} classes: {_counted(Counter(dict(zip(names, counts, strict=True))))}")


def _show_folders(files: Tree, used: set[str], classes: Classes) -> None:
    folders = {name: {os.path.dirname(x) for x in used & {*classes[name]}} for name in classes}
    if merged := [name for name in folders if len(folders[name]) > 1]:
        _show(f"Several folders were merged into each of these classes: {_brief(merged)}")
    # Name each unused folder as a whole, by the highest part of its path that gave nothing.
    busy = {x[:end] for x in files if used.intersection(files[x]) for end in range(len(x) + 1)}

    def folder(parts: tuple[str, ...]) -> str:
        return "/".join(parts[: sum(parts[:end] in busy for end in range(len(parts)))] or ".") + "/"

    unused = Counter(
        folder(parts) if _is_image(x) else "*" + os.path.splitext(x)[1]
        for parts, paths in files.items()
        for x in paths
        if x not in used
    )
    if unused:
        _show(f"Files passed over: {_counted(unused)}")


def _decode(path: str, size: int) -> tuple[np.ndarray, float]:
    """RGB pixels, under twice the size, and the value that 255 stands for if it had more bits."""
    image: Image.Image
    # One read, as threads trade Python's lock at each of the many that Pillow would make.
    with Image.open(io.BytesIO(Path(path).read_bytes())) as image:
        image.draft("RGB", (size, size))  # a large JPEG decodes at a fraction of its size
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    peak = 0.0
    if image.mode.startswith(("I", "F")):  # `convert` would clip these
        values = np.asarray(image, "float32")
        if not np.isfinite(values).all() or values.min() < 0:
            raise ValueError("it has negative or non-finite values, so save it with 8 bits")
        peak = float(values.max())
        image = Image.fromarray(np.rint(values / (peak or 1) * 255).astype("uint8"))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        page = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        if np.asarray(page).min() > 255 - _NEARLY_BLACK:  # white ink needs a dark ground
            page = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
        image = page
    if image.mode != "RGB":
        image = image.convert("RGB")
    # Averaging blocks first keeps fine detail from aliasing in the bilinear step.
    if (block := (max(image.width // size, 1), max(image.height // size, 1))) != (1, 1):
        image = image.reduce(block)
    return np.asarray(image), peak


def _decode_some(paths: Iterable[str], size: int) -> tuple[np.ndarray, list[float], list[str]]:
    """The resized pixels, the peaks from `_decode`, and what is wrong with the other files."""
    decoded, broken = [], []
    for path in paths:
        try:
            decoded.append(_decode(path, size))
        except Image.UnidentifiedImageError:
            broken.append(f"{path}: not an image, or of a kind that Pillow cannot read")
        except Exception as error:  # Pillow's decoders raise many kinds
            broken.append(f"{path}: {error}")
    pixels = np.empty((len(decoded), size, size, 3), "uint8")
    with tf.device("CPU"):
        sides = tf.constant([size, size])
        for row, (image, _) in enumerate(decoded):
            # The bare op takes half the time of Pillow's `resize`, which costs more than decoding.
            pixels[row] = tf.raw_ops.ResizeBilinear(
                images=image[None], size=sides, half_pixel_centers=True
            )
    return pixels, [peak for _, peak in decoded], broken


def _decode_all(paths: list[str], size: int) -> np.ndarray:
    shape, workers = (len(paths), size, size, 3), os.process_cpu_count() or 1
    groups = (paths[start : start + 16] for start in range(0, len(paths), 16))
    peaks, broken = [], []
    with _store(math.prod(shape)) as store, _large_photos(), ThreadPoolExecutor(workers) as pool:
        results = pool.map(lambda x: _decode_some(x, size), groups, buffersize=2 * workers)
        for some_pixels, some_peaks, some_broken in results:
            store.write(some_pixels)
            peaks += some_peaks
            broken += some_broken
        if broken:
            raise ValueError("Mend or remove these images:\n" + "\n".join(broken))
        store.flush()
        pixels = np.memmap(store, "uint8", "r+", shape=shape)
    _share_range(pixels, np.array(peaks), paths)
    if all(image.max() < _NEARLY_BLACK for image in pixels):
        raise ValueError(
            f"Every image is nearly black, as '{paths[0]}' is. If they store 12 bits of colour "
            "in 16, or only 0 and 1, save them with the full range of 8 bits."
        )
    return pixels


def _share_range(pixels: np.ndarray, peaks: np.ndarray, paths: list[str]) -> None:
    """Put the images of more than 8 bits on one scale, as brightness may tell classes apart."""
    # White is 1, or the top of an even number of bits, as sensors have.
    bits = math.ceil(peaks.max()).bit_length()
    white = 1 if bits <= 1 else 2 ** (bits + bits % 2) - 1
    deep = np.flatnonzero(peaks)
    if dark := [paths[row] for row in deep if 255 * peaks[row] / white < _NEARLY_BLACK]:
        raise ValueError(
            f"These images would be nearly black in the range 0 to {white:,}, which "
            f"'{paths[peaks.argmax()]}' needs: {_brief(dark)}. Save the images with 8 bits."
        )
    for row in deep:
        pixels[row] = np.rint(pixels[row] * (peaks[row] / white))


@contextmanager
def _store(needed: int) -> Iterator[Any]:
    """A temporary file, or an error that says how much room it needs."""
    folder = tempfile.gettempdir()
    try:
        if shutil.disk_usage(folder).free < needed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise OSError(
            error.errno,
            f"{error.strerror}. The decoded images need {math.ceil(needed / 1e6):,} MB in "
            f"'{folder}'. Make room, set TMPDIR to another folder, or use a smaller size.",
        ) from error


@contextmanager
def _large_photos() -> Iterator[None]:
    """Pillow's limit is global, and lies below a phone's 200 megapixels. It refuses at twice it."""
    limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = limit and max(limit, _MAX_PIXELS // 2)
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _batches(pixels: np.ndarray, ids: np.ndarray, batch_size: int, shuffle: bool) -> Any:
    def read(rows: Any, labels: Any) -> tuple[Any, Any]:
        batch = tf.numpy_function(lambda rows: np.asarray(pixels[rows]), [rows], "uint8")
        return tf.ensure_shape(batch, (None, *pixels.shape[1:])), labels

    samples = tf.data.Dataset.from_tensor_slices((np.arange(len(ids)), ids))
    return (
        (samples.shuffle(len(ids)) if shuffle else samples).batch(batch_size).map(read).prefetch(2)
    )


def _import_tfds(name: str) -> Any:
    """The library, if it knows the name. It would look for any other name on the network."""
    missing = f"No such folder: '{name}'."
    form = r"(?P<community>[a-z]{2,}:)?(?P<set>[a-z][\w-]*)(/(?P<config>[\w.=-]+))?(:[\d.*]+)?"
    if not (match := re.fullmatch(form, name)) or os.path.isdir(match["set"]):
        raise FileNotFoundError(missing)
    try:
        import tensorflow_datasets as tfds
    except ModuleNotFoundError as error:
        raise FileNotFoundError(f"{missing} For a tensorflow-datasets name, {_INSTALL}") from error
    listed = match["set"] in tfds.list_builders(with_community_datasets=False) and (
        not match["config"] or match["config"] in tfds.builder_cls(match["set"]).builder_configs
    )
    store = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    if not (listed or match["community"] or (store / name.split(":")[0]).is_dir()):
        raise FileNotFoundError(f"{missing} Nor is it a tensorflow-datasets name.")
    return tfds


def _from_tfds(name: str, size: int, batch_size: int) -> tuple[Any, Any, list[str]]:
    tfds, split = _import_tfds(name), ["train[:90%]", "train[90%:]"]
    splits, info = tfds.load(name, split=split, as_supervised=True, with_info=True)
    image_key, label_key = info.supervised_keys
    names = info.features[label_key].names
    undecoded = tfds.load(name, split=split[0], decoders={image_key: tfds.decode.SkipDecoding()})
    labels = undecoded.map(lambda sample: sample[label_key]).batch(4096)
    counts = np.bincount(np.concatenate(list(labels)), minlength=len(names))
    _show_classes(name, names, counts.tolist(), len(splits[1]))

    def shrink(image: Any, label: Any) -> tuple[Any, Any]:
        image = tf.image.resize(image[..., :3], (size, size), antialias=True)
        return tf.cast(tf.round(tf.broadcast_to(image, (size, size, 3))), "uint8"), label

    train, held_out = (part.map(shrink, tf.data.AUTOTUNE) for part in splits)
    # Shuffled after resizing, so that the buffer's memory does not depend on the photos' size.
    train, held_out = (x.batch(batch_size).prefetch(2) for x in (train.shuffle(4096), held_out))
    return train, held_out, names
