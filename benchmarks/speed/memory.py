"""Measures each penalty's peak extra memory, forward plus backward, on a CPU under Linux.

MALLOC_MMAP_THRESHOLD_=16384 KERAS_BACKEND=jax python -m benchmarks.speed.memory
The variable makes the allocator hand freed arrays back, so that the process's size tracks them.
"""

import argparse
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.speed import timing
from benchmarks.speed.cases import PENALTIES, Case

CASES = ["128x2048,10", "1280x2048,10", "128x20480,10", "4096x256,10", "40960x256,10"]
CASES += ["128x56x56x256,10,bfloat16"]


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Callable[[], Any]) -> int:
    call()
    gc.collect()
    time.sleep(0.3)  # JAX frees that call's arrays in another thread
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident("VmRSS")
    result = call()
    peak = _resident("VmHWM")
    del result
    return peak - before


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", default=CASES, help=Case.parse.__doc__)
    options = parser.parse_args(arguments)

    rows = [["Case", "Activations, MB", *(f"{name}, times that" for name in PENALTIES)]]
    for case in options.cases:
        x, labels = Case.parse(case).arrays()
        peaks = (
            peak_bytes(timing.compiled(timing.differentiated(penalty), timing.MODES[0], x, labels))
            for penalty in PENALTIES.values()
        )
        rows.append([case, f"{x.nbytes / 1e6:.0f}", *(f"{peak / x.nbytes:.1f}" for peak in peaks)])
    print(timing.BACKEND, timing.MODES[0])
    print(tables.markdown(rows))


if __name__ == "__main__":
    main()
