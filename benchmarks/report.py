"""What a benchmark is given: its sizes, its pipelines, and a place for its figures."""

import contextlib
import statistics
from collections import defaultdict

from tests.support.pipeline import Pipeline


class Bench:
    def __init__(self, stack, folder, options):
        self.stack, self.folder, self.options = stack, folder, options
        self.results = {"scale": options.scale, "figures": {}, "costs": {}, "targets": [], "not_run": []}

    def size(self, usual):
        return max(1, int(usual * self.options.scale))

    def pipeline(self, **options):
        return contextlib.closing(Pipeline(self.stack, self.folder, **options))

    def interleave(self, contenders):
        """Run each in turn, several times. Each returns {label: figure}. Prints them, and returns their medians."""
        figures = defaultdict(list)
        for _ in range(self.options.repeats):
            for contender in contenders:
                for label, figure in contender().items():
                    figures[label].append(figure)
        return {label: self.figure(label, *values) for label, values in figures.items()}

    def figure(self, label, *values):
        median = statistics.median(values)
        spread = f"  ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
        print(f"  {label:<70}{number(median):>10}{spread}", flush=True)
        self.results["figures"][label] = {"median": median, "runs": values}
        return median

    def cost(self, label, seconds, megabytes=None):
        print(f"  {label:<70}{number(seconds):>10} s" + (f"{megabytes:>8,.0f} MB" if megabytes else ""), flush=True)
        self.results["costs"][label] = {"seconds": seconds, "megabytes": megabytes}

    def target(self, label, figure, *, at_least=None, at_most=None, **more):
        """One with `headline=True` is repeated when all benchmarks have run."""
        met = figure >= at_least if at_most is None else figure <= at_most
        target = {"label": label, "figure": figure, "at_least": at_least, "at_most": at_most, "met": met, **more}
        print(verdict(target), flush=True)
        self.results["targets"].append(target)

    def versus(self, work, peer, times, *, at_least, **more):
        """A target that the chart shows: how many times better tieout is than the best peer."""
        self.target(f"{work}: times better than {peer}", times, at_least=at_least, work=work, peer=peer, **more)

    def not_run(self, peer, reason):
        print(f"  not run: {peer}. {reason}", flush=True)
        self.results["not_run"].append(peer)


def verdict(target):
    goal = f"at least {target['at_least']:,}" if target["at_most"] is None else f"at most {target['at_most']:,}"
    return f"  {'met   ' if target['met'] else 'MISSED'} {target['label']:<63}{number(target['figure']):>10}  ({goal})"


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
