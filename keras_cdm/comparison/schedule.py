"""Makes the runs that the ledger lacks, once it has checked that its runs would come out alike."""

from keras_cdm import _backend
from keras_cdm.comparison.ledger import Ledger
from keras_cdm.comparison.methods import Method
from keras_cdm.comparison.report import Record, alike
from keras_cdm.comparison.runs import Runner


class Schedule:
    def __init__(self, runner: Runner, book: Ledger, verbose: bool) -> None:
        self.runner, self.book, self.verbose = runner, book, verbose
        self.reused, self.repeatable = False, not _backend.on_gpu()

    def measure(self, methods: list[Method], seeds: range) -> dict[str, list[Record]]:
        records = self.book.records
        for method in methods:
            stored = [run for key, run in records.items() if key[:2] == (method.name, method.rate)]
            if stored and self.repeatable:
                self._check(method, min(stored, key=lambda run: run["diverged"]))
        for seed in seeds:
            missing = [m for m in methods if (m.name, m.rate, seed) not in records]
            # A recording does not outlive the call, so a seed's runs are all made, or none.
            recordings = {records.get((m.name, m.rate, seed), {}).get("batches") for m in methods}
            missing = methods if len(recordings) > 1 else missing
            self.reused |= missing != methods
            if missing:
                self.runner.train.restart(seed)
            for method in missing:
                self.book.add(self._run(method, seed))
        return {m.name: [records[m.name, m.rate, seed] for seed in seeds] for m in methods}

    def _check(self, method: Method, stored: Record) -> None:
        """Code can read anything, so the only way to know it is to repeat one of its runs."""
        seed, pipelines = stored["seed"], self.runner.pipelines
        self.runner.train.restart(seed)
        first = self._run(method, seed, ", to check the stored run")
        if alike(first, stored):
            return
        for pipeline in pipelines:  # read anew, to see whether it is random
            pipeline.played = True
            pipeline.restart(seed)
            pipeline.begin_epoch(0)
        random = any(pipeline.once for pipeline in pipelines)
        if not random and alike(first, self._run(method, seed, ", to check it again")):
            self.book.refuse(f"a run of {method.name!r} now comes out differently")
        self.repeatable = False

    def _run(self, method: Method, seed: int, purpose: str = "") -> Record:
        record = self.runner.run(method, seed)
        if self.verbose:
            print(f"Seed {seed}, {method.name}{purpose}: {record['score']:.4f}", flush=True)
        return record
