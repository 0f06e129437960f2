"""Reproduces the experiments of Zhang, Liu and Du (Entropy 26(1):7, 2024). Runs resume.

python -m benchmarks.paper.reproduce table2 --only mnist
"""

import argparse
import dataclasses
from typing import Any

import numpy as np
from matplotlib import pyplot

from benchmarks import data, tables
from benchmarks.paper import experiments
from benchmarks.paper.experiments import Task

# The paper gives no epoch counts; these are ours.
MNIST = Task("mnist", "dense", 5, image_size=28, test_noise=0.2, monitor_every=100)
RESNET18 = Task("cifar10", "resnet18+head", 20, test_noise=0.05)
RESNET50 = Task("cifar10", "resnet50+head", 20, test_noise=0.05, monitor_every=100)
MINI_IMAGENET = Task("mini_imagenet", "inception", 20, image_size=84, test_noise=0.05)

# Every experiment also has its baseline.
PAPER = {"CDM 0.3": ("paper", 0.3)}
RIVALS = {"Dropout 0.5": ("dropout", 0.5), "DeCov 0.1": ("decov", 0.1), "EDM 0.1": ("edm", 0.1)}
OURS = {"Our CDM default": ("cdm",), "Our log-det default": ("logdet",)}
FACTORS = {str(factor): ("paper", factor) for factor in (0.1, 0.2, 0.3, 0.4)}

replace = dataclasses.replace
EXPERIMENTS = {
    "table2": (
        {"mnist": MNIST, "resnet18": replace(RESNET18, site="head")},
        RIVALS | PAPER | OURS,
    ),
    "table3": ({"resnet18": RESNET18, "resnet50": RESNET50}, RIVALS | PAPER | OURS),
    "table4": (
        {"inception": MINI_IMAGENET, "mobilenet": replace(MINI_IMAGENET, network="mobilenet")},
        PAPER | OURS | {"attach(model)": ("default",)},
    ),
    "figure2": ({"mnist": MNIST, "cifar10": RESNET18, "mini_imagenet": MINI_IMAGENET}, {}),
    "figure3": ({"mnist": MNIST, "resnet50": RESNET50}, FACTORS),
    "figure4": ({"mnist": MNIST, "resnet50": RESNET50}, FACTORS),
    # What the paper leaves open. Every table also shows clipped noise.
    "readings": (
        {
            "preactivation": replace(MNIST, site="preactivation"),
            "1-epoch": replace(MNIST, epochs=1),
            "15-epochs": replace(MNIST, epochs=15),
        },
        PAPER,
    ),
}

Results = dict[str, dict[str, list[dict[str, Any]]]]  # setting, then method, then one per seed


def table(results: Results) -> str:
    """Accuracy in percent, as mean ± standard deviation over the seeds."""
    rows = [
        ["Setting", "Method", "Train", "Test", "Train − test", "Test, clipped", "Test, no noise"]
    ]
    for setting, by_method in results.items():
        for method, runs in by_method.items():
            values = np.array(
                [
                    [r["train"], r["noisy"], r["train"] - r["noisy"], r["clipped"], r["test"]]
                    for r in runs
                ]
            )
            cells = [
                f"{v.mean():.2f}" + (f" ± {v.std(ddof=1):.2f}" if len(v) > 1 else "")
                for v in values.T
            ]
            rows.append([setting, method, *cells])
    return tables.markdown(rows)


def grid(rows: int, columns: int, size: tuple[float, float] = (3.6, 3)) -> np.ndarray:
    figsize = (size[0] * columns, size[1] * rows)
    return pyplot.subplots(rows, columns, figsize=figsize, squeeze=False, layout="constrained")[1]


def figure2(tasks: dict[str, Task], options: argparse.Namespace) -> None:
    """Noisy test images above their originals."""
    for ax, task in zip(grid(len(tasks), 1, (6, 1.9))[:, 0], tasks.values(), strict=True):
        clean = data.scale(data.load(task.dataset, options.data, task.image_size)[1].x[:8])
        mosaic = np.vstack([np.hstack(data.add_noise(clean, task.test_noise)), np.hstack(clean)])
        ax.imshow((mosaic.clip(-1, 1) + 1) / 2, cmap="gray")
        ax.set(
            title=f"{task.dataset}: noise {task.test_noise} above, none below", xticks=[], yticks=[]
        )


def figure3(results: Results) -> None:
    """The logarithms of both S, and their gap, averaged over the seeds."""
    titles = {"s_mix": "ln S_mix", "s_class": "ln S_class", "gap": "gap"}
    for axes, (setting, by_factor) in zip(grid(len(results), 3), results.items(), strict=True):
        for ax, (key, title) in zip(axes, titles.items(), strict=True):
            for factor, runs in by_factor.items():
                curves = np.array([run["monitor"][key] for run in runs])
                curves = curves if key == "gap" else np.log(curves)
                ax.plot(runs[0]["monitor"]["step"], curves.mean(axis=0), label=factor)
            ax.set(title=f"{setting}: {title}", xlabel="training step")
        axes[-1].legend(title="factor", loc="center left", bbox_to_anchor=(1, 0.5))


def figure4(results: Results) -> None:
    """Accuracy without noise, with the seeds' standard deviation."""
    for ax, (setting, by_factor) in zip(
        grid(1, len(results), (4.5, 3))[0], results.items(), strict=True
    ):
        for key in ("train", "test"):
            values = np.array([[run[key] for run in runs] for runs in by_factor.values()])
            spread = values.std(axis=1, ddof=1) if values.shape[1] > 1 else None
            ax.errorbar(
                list(by_factor), values.mean(axis=1), spread, marker="o", capsize=3, label=key
            )
        ax.set(title=setting, xlabel="factor", ylabel="accuracy (%)")
        ax.legend()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument(
        "--only", nargs="+", help="run only these settings, such as mnist or resnet18"
    )
    parser.add_argument("--methods", nargs="+", help="run only these kinds, such as paper")
    parser.add_argument("--stand-in", help="a data set to use in mini_imagenet's place")
    parser.add_argument("--image-size", type=int, default=64, help="of the stand-in's images")
    experiments.add_arguments(parser, "runs/reproduce")
    options = parser.parse_args(arguments)

    tasks, methods = EXPERIMENTS[options.experiment]
    if set(options.only or []) - set(tasks):
        parser.error(f"--only takes some of {list(tasks)}")
    kinds = list(dict.fromkeys(method[0] for method in methods.values()))
    if set(options.methods or []) - set(kinds):
        parser.error(f"--methods takes some of {kinds}")
    methods = {name: m for name, m in methods.items() if m[0] in (options.methods or kinds)}
    tasks = {name: experiments.scaled(tasks[name], options) for name in options.only or tasks}
    for name, task in tasks.items():
        if task.dataset == "mini_imagenet" and options.stand_in:
            tasks[name] = replace(task, dataset=options.stand_in, image_size=options.image_size)
        elif task.dataset == "mini_imagenet" and options.data is None:
            parser.error("mini_imagenet is not in tensorflow-datasets: give --data or --stand-in")

    results: Results = {setting: {} for setting in tasks}
    options.output.mkdir(parents=True, exist_ok=True)
    for setting, task in tasks.items() if methods else ():
        chosen = {name: experiments.method(*method) for name, method in methods.items()}
        folder, seeds = f"{options.experiment}-{setting}", range(options.seeds or 5)
        for record in experiments.compare(folder, task, chosen, seeds, options).records:
            last = {key: values[-1] for key, values in record["history"].items()}
            run = {key: 100 * last[key] for key in ("train", "noisy", "clipped")}
            run |= {"test": 100 * record["score"], "monitor": last["monitor"]}
            name = record["method"].replace("baseline", "None")
            results[setting].setdefault(name, []).append(run)

    stem = options.output / "-".join([options.experiment, *(options.only or [])])
    if methods:
        stem.with_suffix(".md").write_text(table(results) + "\n", encoding="utf-8")
        print(table(results))
    if options.experiment.startswith("figure"):
        if options.experiment == "figure2":
            figure2(tasks, options)
        else:
            {"figure3": figure3, "figure4": figure4}[options.experiment](results)
        pyplot.savefig(stem.with_suffix(".png"), dpi=100)
        print(f"Wrote {stem}.png")


if __name__ == "__main__":
    main()
