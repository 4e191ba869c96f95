"""Runs torch's operator database through `dlhub.model`. This is `make test-operators`."""

import argparse
import collections
import concurrent.futures
import json
import os
import sys
from pathlib import Path

from operators.database import FAILURES, SAMPLES, judge_operator, operators
from support.comparison import Verdict

LEAST_RIGHT = 0.8


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators; by default, all")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="for each dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="export with dynamic sizes")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--record", type=Path, help="a file of verdicts, to add to and resume from")
    return parser.parse_args()


def verdicts_by_operator(options):
    names = options.names or list(operators())
    is_resumed = options.record and options.record.exists()
    known = dict(map(json.loads, options.record.read_text().splitlines())) if is_resumed else {}

    def verdicts(name):
        return known.get(name) or judge_operator(
            name, options.samples, options.seed, dynamic=options.dynamic
        )

    with (
        concurrent.futures.ThreadPoolExecutor(options.jobs) as pool,
        open(options.record or os.devnull, "a") as record,
    ):
        for name, found in zip(names, pool.map(verdicts, names), strict=True):
            if name not in known:
                print(json.dumps([name, found]), file=record, flush=True)
            yield name, found


def main():
    totals, count = collections.Counter(), 0
    for name, verdicts in verdicts_by_operator(parse_options()):
        count += 1
        for case, verdict, reason in verdicts:
            totals[verdict] += 1
            if verdict != Verdict.RIGHT:
                print(f"{verdict}: {name} {case}: {' '.join(reason.split())[:300]}", flush=True)
    share = totals[Verdict.RIGHT] / totals.total()
    counts = ", ".join(f"{totals[verdict]} {verdict}" for verdict in Verdict)
    print(f"{count} operators, {totals.total()} samples: {counts}; {share:.1%} right")
    return any(totals[verdict] for verdict in FAILURES) or share < LEAST_RIGHT


if __name__ == "__main__":
    sys.exit(main())
