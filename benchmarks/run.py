"""Run benchmarks from the repository root.

Each section is printed and written to build/benchmarks.
"""

import argparse
import contextlib
import math
import sys
import traceback

from benchmarks import (
    accuracy_contract,
    baseline_violations,
    cluster,
    command_line,
    convex,
    glm,
    imaging,
    lasso,
    layers,
    methods,
    nonlinear,
    prox,
    quantile_svm,
    report,
    resources,
    startup,
    statistical_models,
    summary,
    sums,
    sweep,
)
from benchmarks.runner import BenchmarkResult, BenchmarkRunner
from docs.generate import format_table

SUITES = {
    "summary": summary.BENCHMARKS,
    "lasso": lasso.BENCHMARKS,
    "glm": glm.BENCHMARKS,
    "quantile-svm": quantile_svm.BENCHMARKS,
    "statistical-models": statistical_models.BENCHMARKS,
    "imaging": imaging.BENCHMARKS,
    "sums": sums.BENCHMARKS,
    "prox": prox.BENCHMARKS,
}
MEASUREMENTS = {  # Each returns the header and the rows of a table.
    "start-up": startup.measure_startup,
    "memory": resources.measure_memory,
    "large": resources.measure_large_inputs,
    "command-line": command_line.measure_command_line,
    "cluster": cluster.compare_with_dask_glm,
    "traffic": cluster.measure_traffic,
    "accuracy-contract": accuracy_contract.count_violations,
    "baseline-violations": baseline_violations.count_violations,
    "sweep": sweep.run_sweep,
    "methods": methods.compare_methods,
    "layers": layers.compare_lasso_layers,
    "nonlinear": nonlinear.compare_with_slsqp,
}
_SEPARATE_TABLES = "cvxpy-sweep", "layers", "nonlinear", "start-up", "command-line", "large"
PUBLISHED_SECTIONS = "summary", *report.CONVEX_SETS, *_SEPARATE_TABLES


def run_suite(benchmarks, is_proxkit_only=False):
    """Yield and print the result of each benchmark whose data set is present."""
    with contextlib.closing(BenchmarkRunner()) as runner:
        for benchmark in benchmarks:
            try:
                result = runner.time_proxkit(benchmark) if is_proxkit_only else runner.run_benchmark(benchmark)
            except FileNotFoundError as error:
                print(f"{benchmark.title}: skipped, {error.filename} is absent; set PROXKIT_DATA", file=sys.stderr)
                continue
            except Exception:  # One failed case must not discard the rest of a long run.
                traceback.print_exc()
                result = BenchmarkResult(benchmark.title, benchmark.target, math.nan, {}, {})
            print(*report.format_row(result), sep=" | ", flush=True)
            yield result


def run_convex_section(name, options):
    """Print each row when it is measured, and return the rows."""
    rows = []
    try:
        for row in convex.SECTIONS[name](options):
            print(*row, sep=" | ", flush=True)
            rows.append(row)
    except FileNotFoundError as error:
        print(f"{name}: skipped, {error.filename} is absent; set PROXKIT_DATA", file=sys.stderr)
    return rows


def parse_options(sections):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", choices=sections, help="%(choices)s; default: all")
    parser.add_argument("--publish", action="store_true", help="rewrite docs/benchmarks.md; default: all its sections")
    parser.add_argument("--only", action="append", help="run the cases whose title contains this text; write no file")
    parser.add_argument("--proxkit-only", action="store_true", help="time proxkit alone, unchecked; write no file")
    group = parser.add_argument_group(f"options of the sections {', '.join(convex.SECTIONS)}")
    group.add_argument("--models", nargs="+", metavar="NAME", help="run only these models or QPs; write no file")
    group.add_argument("--seed", type=int, default=1, help="the seed of the models' data; 0 served for tuning")
    group.add_argument("--size", type=float, default=1.0, help="the factor on the size of the data, such as 0.1 or 10")
    options = parser.parse_args()
    options.is_complete = not (options.only or options.proxkit_only or options.models)
    if options.publish and not (options.is_complete and options.size == 1):
        parser.error("--publish needs whole sections at the default size")
    return options


def run_section(name, options, failed_titles):
    """Return the header and the rows of the section's table."""
    if name in convex.SECTIONS:
        return convex.HEADERS.get(name, convex.HEADER), run_convex_section(name, options)
    if name in MEASUREMENTS:
        print(format_table(*(table := MEASUREMENTS[name]())), flush=True)
        return table
    selected = [each for each in SUITES[name] if any(text in each.title for text in options.only or [""])]
    results = list(run_suite(selected, options.proxkit_only))
    failed_titles += [result.title for result in results if math.isnan(result.proxkit_seconds)]
    if options.publish and name == "summary":
        report.publish_summary(results)
    return report.HEADER, list(map(report.format_row, results))


def main():
    sections = [*SUITES, *convex.SECTIONS, *MEASUREMENTS]
    options, failed_titles, tables = parse_options(sections), [], {}
    partial_sections = convex.SECTIONS if options.models else [name for name in SUITES if name != "summary"]
    default_sections = PUBLISHED_SECTIONS if options.publish else sections if options.is_complete else partial_sections
    for name in options.sections or default_sections:
        header, tables[name] = run_section(name, options, failed_titles)
        if options.is_complete:
            report.write_table(name + f"-size{options.size:g}" * (options.size != 1), header, tables[name])
        if options.publish and name in _SEPARATE_TABLES:
            report.publish_table(name, header, tables[name])
        if options.publish and name in report.CONVEX_SETS and all(map(tables.get, report.CONVEX_SETS)):
            report.publish_convex_tables(tables)
    sys.exit(f"failed cases: {'; '.join(failed_titles)}" if failed_titles else 0)


if __name__ == "__main__":
    main()
