"""python -m benchmarks [JOB ...] prints the table of docs/performance.md, and fails if a goal is missed."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import disk, size, soak, speed

JOBS = {
    job.__name__: job
    for job in (
        speed.start_up,
        speed.against_polygraphy,
        speed.minilm_on_tvm,
        speed.second_diff,
        size.many_nodes,
        size.large_weights,
        size.large_intermediates,
        disk.peak_disk,
        soak.soak,
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)} (default: all)")
missed = 0
print("| Job | Measured | Goal | Met |\n|---|---|---|---|")
for name in parser.parse_args().jobs or JOBS:
    with tempfile.TemporaryDirectory() as folder:
        for row in JOBS[name](Path(folder)):
            print(f"| {row.job} | {row.figures} | {row.goal} | {'yes' if row.met else 'NO'} |", flush=True)
            missed += not row.met
sys.exit(bool(missed))
