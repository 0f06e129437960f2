"""Fine-tunes a keras-hub text classifier: python finetune_text.py tickets.csv"""

import argparse
import csv
import json
from pathlib import Path

import keras
import keras_hub
import pandas

import keras_cdm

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
    verbatim = {"dtype": str, "na_filter": False, "index_col": False, "encoding": "utf-8-sig"}
    table = pandas.read_csv(options.data, sep=None, engine="python", **verbatim)
    table = table.rename(columns=lambda name: name.strip().lower())[["text", "label"]]
except (OSError, KeyError, ValueError, csv.Error) as error:
    parser.error(f"expected a CSV file in UTF-8 with the columns text and label: {error}")
table = table.fillna("").map(str.strip)
table = table[(table != "").any(axis=1)]  # spreadsheets leave empty rows
if len(gaps := table.index[(table == "").any(axis=1)]):
    parser.error(f"these rows below the header lack a text or a label: {(gaps + 1).tolist()}")
table = table.sample(frac=1, random_state=0)
labels, names = pandas.factorize(table["label"], sort=True)
if len(names) < 2 or not names.str.casefold().is_unique:
    parser.error(f"expected two or more labels that differ by more than case: {names.tolist()}")
texts, held = table["text"].tolist(), 1 + len(table) // 10

model = keras_hub.models.TextClassifier.from_preset(options.preset, num_classes=len(names))
model.preprocessor.sequence_length = options.length
if options.lora:
    model.backbone.enable_lora(options.lora)

trainer = keras_cdm.attach(model)
rate = options.learning_rate or (1e-3 if options.lora else 5e-5)
trainer.compile(keras.optimizers.Adam(rate), metrics=["accuracy"])
trainer.fit(
    texts[held:],
    labels[held:],
    validation_data=(texts[:held], labels[:held]),
    batch_size=options.batch_size,
    epochs=options.epochs,
    callbacks=[
        keras.callbacks.EarlyStopping("val_accuracy", patience=3, restore_best_weights=True)
    ],
)

keras_cdm.detach(trainer).save(options.output)
names_file.write_text(json.dumps(names.tolist()))
print(f"Saved {options.output}: strings to logits for the classes in {names_file}.")
