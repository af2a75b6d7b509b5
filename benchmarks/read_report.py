"""List the faults in a file from `mxfp4-linear report`, and where our rules chose badly.

python benchmarks/read_report.py REPORT.json
"""

import sys
from pathlib import Path

from mxfp4_linear.bench.contenders import PLAIN_READ
from mxfp4_linear.diagnostics import survey, verdicts
from mxfp4_linear.errors import MXFP4Error


def lines(report):
    yield from (f"{name}: {value}" for name, value in report["environment"].items())
    yield from map(verdicts.describe_fault, verdicts.faults(report))
    compared = sorted(verdicts.comparisons(report), key=lambda each: -each.gain)
    missed = [each for each in compared if each.gain > verdicts.WORTH_TUNING]
    untried = sum(row["verdict"] == "not run" for row in report["timings"])
    yield ""
    yield f"The rules chose badly in {len(missed)} of {len(compared)} cases ({untried} not timed)."
    for each in missed:
        yield f"{each.gain:.2f} times too slow: {each.best['scheme']} {each.best['shape']}"
        for label, row in (("rules", each.by_rules), ("best", each.best)):
            yield f"  {label:6}{row['microseconds']:9.2f} µs  {row['backend']} {row['plan']}"
    for each in compared:
        for peer, speedup in each.peers.items():
            if peer != PLAIN_READ and (at_best := speedup * each.gain) < 1:
                case = f"{each.best['scheme']} {each.best['shape']}"
                yield f"No plan is as fast as {peer} at {case}: the best reaches {at_best:.2f}"


def main(path):
    try:
        for line in lines(survey.read(Path(path))):
            print(line if line.isprintable() else ascii(line))  # the file is a stranger's
    except MXFP4Error as error:
        sys.exit(f"error: {error}")
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        sys.exit(f"error: {path} is damaged ({error!r}); ask for the file as it was written")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
