"""The commands and their options. Nothing slow is imported before a command runs."""

import importlib
import io
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from proxkit.cli.io.console import print_message
from proxkit.losses import list_loss_names

MODEL_NAMES = (
    "lasso", "elastic-net", "group-lasso", "multi-task", "huber", "quantile", "poisson", "tweedie", "gamma",
    "cox", "logistic", "svm", "svm-l1", "sparse-glm", "online-regressor", "online-classifier",
)  # fmt: skip
_MODEL_ALIASES = {
    "multitasklasso": "multi-task", "huberlasso": "huber", "quantileregressor": "quantile", "poissonlasso": "poisson",
    "logisticlasso": "logistic", "linearsvc": "svm", "tweedielasso": "tweedie", "coxlasso": "cox",
}  # fmt: skip
_PENALTY_NAMES = "lasso", "mcp", "scad", "adaptive", "l1", "ridge", "sorted-l1", "fused"
_INPUT_PATH = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT_PATH = click.Path(path_type=Path)


class _FiniteFloatRange(click.FloatRange):
    """A finite number, with a point or a comma as the decimal separator."""

    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        value = value.replace(",", ".") if isinstance(value, str) else value
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not finite.", param, ctx)

    def _describe_range(self) -> str:
        return "" if self.min is None else super()._describe_range()


class _ModelChoice(click.Choice):
    """Also accepts the class name of an estimator."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        names = {name.replace("-", ""): name for name in MODEL_NAMES} | _MODEL_ALIASES
        return super().convert(names.get(value.lower().replace("-", "").replace("_", ""), value), param, ctx)


_NONNEGATIVE, _OPEN_UNIT_INTERVAL = _FiniteFloatRange(0), _FiniteFloatRange(0, 1, min_open=True, max_open=True)
_POSITIVE = _FiniteFloatRange(0, min_open=True)


def _parse_delimiter(_: Any, __: Any, value: str | None) -> str | None:
    value = "\t" if value in ("tab", r"\t") else value
    if value is not None and (len(value) != 1 or not value.isascii() or value in '"\r\n'):
        raise click.BadParameter('give one character, or "tab".')
    return value


def _add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--na", multiple=True, metavar="TEXT", help="An additional missing-value marker, such as -200."),
        click.option("--sheet", help="A workbook's sheet, by name or 1-based index."),
        click.option("--header", type=click.IntRange(0), metavar="ROW", help="The header row, or 0 for none."),
        click.option("--delimiter", callback=_parse_delimiter, help="The field delimiter. By default detected."),
        click.option("--decimal", type=click.Choice([".", ","]), help="The decimal separator, if ambiguous."),
        click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="The field order, if ambiguous."),
        click.option("--encoding", help="Such as cp1252. By default detected."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _dispatch_command(name: str, options: dict[str, Any]) -> None:
    from proxkit.cli.reading.grid import ReadOptions

    read_options = ReadOptions(**{field: options.pop(field) for field in ReadOptions.__dataclass_fields__})
    importlib.import_module(f"proxkit.cli.commands.{name}").run_command(read_options=read_options, **options)


def _create_columns_option(*names: str, help: str) -> Any:
    return click.option(*names, multiple=True, metavar="COLUMN", help=help)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="proxkit")
def proxkit() -> None:
    """Select variables, predict, denoise and impute, with a proven bound on the error of each fit."""


@proxkit.command()
@click.argument("file", type=_INPUT_PATH)
@_create_columns_option("--target", "targets", help="The target: none for LIBSVM, or several for multi-task.")
@click.option("--model", type=_ModelChoice(MODEL_NAMES), metavar="NAME", help=f"One of {', '.join(MODEL_NAMES)}. "
              "By default lasso for numbers, and logistic for classes.")  # fmt: skip
@_create_columns_option("--drop", help="Exclude a column. Repeat it, or list several with commas.")
@_create_columns_option("--keep", help="Include a column that is excluded by default.")
@_create_columns_option("--categorical", help="Read a column's numbers as categories.")
@_create_columns_option("--unpenalized", help="Keep a column in the model, without shrinkage.")
@click.option("--reference", "references", multiple=True, metavar="COLUMN=LEVEL", help="By default the first level.")
@click.option("--weights", metavar="COLUMN", help="The weight of each row, in the fit and in the scores.")
@click.option("--offset", metavar="COLUMN", help="A known term of the linear predictor.")
@click.option("--exposure", metavar="COLUMN", help="Model the target per unit of it. Implies --model poisson.")
@click.option("--trials", metavar="COLUMN", help="The number of trials, of which the target counts the successes.")
@click.option("--event", metavar="COLUMN", help="Fit a Cox model: 1 if the target's time is an event, 0 if censored.")
@click.option("--event-value", metavar="TEXT", help="The value of --event that marks an event, such as dead.")
@click.option("--start", metavar="COLUMN", help="With --event, the time after which a row is at risk.")
@click.option("--strata", metavar="COLUMN", help="With --event, each of its values has its own baseline hazard.")
@click.option("--alpha", type=_NONNEGATIVE, help="The penalty's weight, in place of cross-validation.")
@click.option("--rule", type=click.Choice(["min", "1se"]), help="The best alpha (the default), or the largest near it.")
@click.option("--full-search", is_flag=True, help="Cross-validate alpha on all training rows of a very large table.")
@click.option("--group-by", metavar="COLUMN", help="Keep the rows that share its value in one fold.")
@click.option("--auto-group/--no-auto-group", default=True, help="Group folds by repeated IDs (the default).")
@click.option("--time", metavar="COLUMN", help="Validate on later rows only, ordered by this column.")
@click.option("--folds", type=click.IntRange(2, 100), default=5, show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True, help="Seeds the folds.")
@click.option("--standardize/--no-standardize", default=None, help="By default on, except for LIBSVM.")
@click.option("--l1-ratio", type=_FiniteFloatRange(0, 1), help="The fraction of L1 in the elastic net.")
@click.option("--quantile", "quantiles", type=_OPEN_UNIT_INTERVAL, multiple=True, help="For --model quantile.")
@click.option("--loss", type=click.Choice(list_loss_names()), help="For sparse-glm.")
@click.option("--penalty", type=click.Choice(_PENALTY_NAMES), help="The last four are for sparse-glm.")
@click.option("--gamma", type=_POSITIVE, help="The parameter of --penalty mcp, scad or adaptive.")
@click.option("--power", type=_FiniteFloatRange(1, 2), help="For --model tweedie. By default 1.5.")
@click.option("--ties", type=click.Choice(["efron", "breslow"]), help="For --model cox. By default efron.")
@click.option("--relax", is_flag=True, default=None, help="Refit the selected columns without the penalty.")
@click.option("--stability", is_flag=True, help="Also run stability selection, which bounds the false selections.")
@click.option("--max-false-selections", type=_POSITIVE, help="The bound for --stability. By default 1.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--report", type=_OUTPUT_PATH, metavar="FILE.html", help="Write an HTML report with plots.")
@click.option("--table", type=_OUTPUT_PATH, metavar="FILE.csv", help="Write the table of coefficients.")
@click.option("--save", type=_OUTPUT_PATH, metavar="FILE.json", help="Write the model, for predict.")
@_add_read_options
def fit(**options: Any) -> None:
    """Select the variables that predict a column of a CSV, TSV, XLSX, Parquet or LIBSVM file."""
    _dispatch_command("fit", options)


@proxkit.command()
@click.argument("model", type=_INPUT_PATH)
@click.argument("file", type=_INPUT_PATH)
@click.option("--output", "-o", type=_OUTPUT_PATH, metavar="OUT.csv", help="By default, standard output.")
@click.option("--at", "times", type=_FiniteFloatRange(), multiple=True, metavar="TIME", help="Add the survival at it.")
@_add_read_options
def predict(**options: Any) -> None:
    """Add a saved model's predictions to each row of a file."""
    _dispatch_command("predict", options)


@proxkit.command()
@click.argument("file", type=_INPUT_PATH)
@click.option("--output", "-o", type=_OUTPUT_PATH, help="A PNG, TIFF or CSV. For a table, by default standard output.")
@_create_columns_option("--column", "columns", help="Required if a table has several numeric columns.")
@click.option("--weight", type=_NONNEGATIVE, help="The TV weight, in data units. By default from the noise.")
@click.option("--noise", type=_NONNEGATIVE, help="The noise standard deviation. By default estimated.")
@click.option("--anisotropic", is_flag=True, help="Use anisotropic total variation for an image.")
@_add_read_options
def denoise(**options: Any) -> None:
    """Remove noise and keep edges, in a PNG, a TIFF or a table's column."""
    _dispatch_command("denoise", options)


@proxkit.command()
@click.argument("file", type=_INPUT_PATH)
@click.option("--output", "-o", type=_OUTPUT_PATH, metavar="OUT.csv", help="By default, standard output.")
@click.option("--triples/--wide", default=None, help="Whether three columns are a row, a column and a value.")
@click.option("--row", metavar="COLUMN", help="With --column and --value, names the columns of the triples.")
@click.option("--column", metavar="COLUMN")
@click.option("--value", metavar="COLUMN")
@_create_columns_option("--drop", help="Neither use nor impute a column.")
@_create_columns_option("--keep", help="Include a column that is excluded by default.")
@click.option("--alpha", type=_NONNEGATIVE, help="The penalty's weight. By default validated on 10% of the entries.")
@_add_read_options
def complete(**options: Any) -> None:
    """Impute the missing values in a table's numeric columns, or in row, column, value triples."""
    _dispatch_command("complete", options)


@proxkit.command()
def warmup() -> None:
    """Compile the kernels of all models into the cache, as when building a container image."""
    importlib.import_module("proxkit.cli.commands.warmup").run_command()


@proxkit.command()
@click.argument("file", type=_INPUT_PATH)
@click.option("--output", "-o", type=_OUTPUT_PATH, metavar="OUT.csv", help="By default, standard output.")
@_create_columns_option("--drop", help="Exclude a column.")
@_create_columns_option("--keep", help="Include a column that is excluded by default.")
@click.option("--alpha", type=_NONNEGATIVE, help="The penalty's weight, from 0 to 1. By default cross-validated.")
@_add_read_options
def graph(**options: Any) -> None:
    """List the pairs of numeric columns that are dependent given all others, by the graphical lasso."""
    _dispatch_command("graph", options)


@proxkit.command()
@click.argument("file", type=_INPUT_PATH)
@click.option("--output", "-o", type=_OUTPUT_PATH, metavar="OUT.csv", help="By default, standard output.")
@_create_columns_option("--column", "columns", help="Required if a table has several numeric columns.")
@click.option("--label", metavar="COLUMN", help="A column, such as a date, that labels the ends of each segment.")
@click.option("--penalty", type=_POSITIVE, help="The cost of a change, in noise variances. By default from the data.")
@click.option("--noise", type=_POSITIVE, help="The noise standard deviation. By default estimated.")
@_add_read_options
def changepoints(**options: Any) -> None:
    """List the segments between the changes in the level of a table's column."""
    _dispatch_command("changepoints", options)


def run_cli(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status. An error is printed as one line."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_message(f"Warning: {message}")
            return proxkit.main(arguments, "proxkit", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        print(error.format_message())
        return 2
    except click.ClickException as error:
        print_message(f"Error: {' '.join(error.format_message().split())}")
        return 2
    except click.Abort:
        print_message("Interrupted.")
        return 130
    except MemoryError:
        print_message("Error: the memory ran out: use a part of the file")
    except (ValueError, OSError) as error:  # `InputError` is a ValueError.
        print_message(f"Error: {error}")
    return 1
