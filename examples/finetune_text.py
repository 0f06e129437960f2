"""Fine-tunes a keras-hub text classifier: python finetune_text.py tickets.csv"""

import argparse
import csv
import json
import random
import unicodedata
from pathlib import Path

import keras
import keras_hub
import tensorflow as tf

import keras_cdm


def clean(cells: list[str]) -> list[str]:
    # Files that were joined end to end keep their byte-order marks.
    return [unicodedata.normalize("NFC", cell.lstrip("\ufeff").strip()) for cell in cells]


def find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's index, separator and names. A title or Excel's `sep=;` may stand above it."""
    for index, line in enumerate(lines):
        for separator in ",;\t|":
            cells = next(csv.reader([line.lower()], delimiter=separator, skipinitialspace=True))
            if {"text", "label"} <= set(header := clean(cells)):
                if header.count("text") + header.count("label") > 2:
                    raise ValueError(f"more than one column is named text or label: {line!r}")
                return index, separator, header
    raise ValueError(
        "expected UTF-8 with a header that names the columns text and label, between commas, "
        f"semicolons, tabs or bars. The file starts with {''.join(lines[:3])[:80]!r}"
    )


def read_table(path: Path) -> list[tuple[str, str]]:
    """Each row's text and label, or a ValueError that says which row to mend."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
    except UnicodeDecodeError as error:
        raise ValueError("the file is not in UTF-8. Save it as 'CSV UTF-8'") from error
    csv.field_size_limit(2**31 - 1)
    top, separator, header = find_header(lines)
    text, label, width = header.index("text"), header.index("label"), len(header)

    def refusal(index: int, cause: str) -> ValueError:
        return ValueError(f"the row on line {index + 1} {cause}: {lines[index][:80].rstrip()!r}")

    for index, line in enumerate(lines[:top]):
        cells = clean(line.split(separator))
        if len(cells) >= width and cells[text] and cells[label]:
            raise refusal(index, "looks like data, but stands above the header")

    quoting = 'Put the text in quotes, and write each quote in it as ""'
    reader = csv.reader(lines[top:], delimiter=separator, skipinitialspace=True, strict=True)
    rows, start = {}, top
    try:
        for cells in map(clean, reader):
            end = top + reader.line_num
            if any(cells) and [cell.lower() for cell in cells[:width]] != header:
                rows[start, end] = cells
            start = end
    except csv.Error as error:
        raise refusal(start, f"has a stray quote. {quoting}") from error

    # Some programs end every row with a separator. On some rows only, it may be a text's own.
    trailing = all(cells[width:] == [""] for cells in rows.values())
    named = max(index for index, name in enumerate(header, 1) if name)
    for (start, _), cells in rows.items():
        if len(cells) != width + trailing:
            raise refusal(start, f"should have {width} cells, not {len(cells)}. {quoting}")
        # A spreadsheet gives the rest of a split text a column with no name.
        if any(cells[named:]):
            raise refusal(start, f"has more cells than the header has names. {quoting}")
        if not (cells[text] and cells[label]):
            raise refusal(start, "lacks a text or a label")
    names = {cells[label] for cells in rows.values()}
    # Two stray quotes make one valid cell of the rows between them. Prose has commas, but no tabs.
    for start, end in rows:
        parts = (clean(line.split(separator)) for line in lines[start:end])
        whole = [cells for cells in parts if len(cells) == width + trailing]
        if sum(separator == "\t" or cells[label] in names for cells in whole) > 1:
            raise refusal(start, f"has a quote that swallows the rows up to line {end}. {quoting}")
    folded = (unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names)
    plain = {tuple(name.split()) for name in folded}
    if len(names) < 2 or len(plain) < len(names):
        expected = "two or more labels that differ by more than case, spacing or a full stop"
        raise ValueError(f"expected {expected}: {sorted(names)}")
    return [(cells[text], cells[label]) for cells in rows.values()]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a CSV file in UTF-8, with columns text and label")
parser.add_argument("--preset", default="hf://distilbert/distilbert-base-uncased")
parser.add_argument("--length", type=int, default=128, help="in tokens; longer texts are cut")
parser.add_argument("--lora", type=int, help="train only adapters of this rank, and the head")
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--learning-rate", type=float, help="(default: 5e-5, or 1e-3 with --lora)")
parser.add_argument("--output", type=Path, default=Path("text.keras"))
options = parser.parse_args()
names_file = options.output.with_suffix(".classes.json")
if options.output.suffix != ".keras" or options.output.exists():
    parser.error(f"--output must be a new file that ends in .keras, not {options.output}")
options.output.parent.mkdir(parents=True, exist_ok=True)

try:
    rows = read_table(options.data)
except (OSError, ValueError) as error:
    parser.error(f"{options.data}: {error}")
random.Random(0).shuffle(rows)
names = sorted({label for _, label in rows})
ids = {name: index for index, name in enumerate(names)}
samples = tf.data.Dataset.from_tensor_slices(([x for x, _ in rows], [ids[y] for _, y in rows]))
held = 1 + len(rows) // 10
validation = samples.take(held).batch(options.batch_size)
# A keras-hub task's `fit` does not shuffle.
train = samples.skip(held).shuffle(len(rows)).batch(options.batch_size)

model = keras_hub.models.TextClassifier.from_preset(options.preset, num_classes=len(names))
model.preprocessor.sequence_length = options.length
if options.lora:
    model.backbone.enable_lora(options.lora)

# A random head would spoil the pretrained features in the first steps.
keras_cdm.fit_head(model, train)
trainer = keras_cdm.attach(model)
rate = options.learning_rate or (1e-3 if options.lora else 5e-5)
trainer.compile(keras.optimizers.Adam(rate), metrics=["accuracy"])
untrained, untrained_weights = trainer.evaluate(validation)[1], model.get_weights()
stop = keras.callbacks.EarlyStopping("val_accuracy", patience=3, restore_best_weights=True)
history = trainer.fit(train, validation_data=validation, epochs=options.epochs, callbacks=[stop])
trained = max(history.history.get("val_accuracy", [0]))
if trained < untrained:
    model.set_weights(untrained_weights)

keras_cdm.detach(trainer).save(options.output)
names_file.write_text(json.dumps(names))
print(f"The best validation accuracy was {max(trained, untrained):.1%}.")
print(f"Saved {options.output}: strings to logits for the classes in {names_file}.")
