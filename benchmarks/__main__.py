"""python -m benchmarks [JOB ...] prints the table of docs/performance.md, and fails if a goal is missed.

whisper_on_mnn needs models/whisper-tiny, which benchmarks/decoders.py says how to export.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import disk, searches, size, soak, speed

JOBS = {
    job.__name__: job
    for job in (
        speed.start_up,
        speed.against_polygraphy,
        speed.minilm_on_tvm,
        speed.second_diff,
        speed.many_samples,
        searches.whisper_on_mnn,
        searches.magika_on_tvm,
        searches.silero_on_mnn,
        searches.piper_on_tvm,
        searches.kokoro_on_tvm,
        searches.kokoro_repair,
        size.many_runs,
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
