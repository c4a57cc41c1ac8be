"""The commands and their flags. Each imports what it needs when it runs, to keep the start quick."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from composer_lossguard.base.text import printable
from composer_lossguard.errors import LossGuardError
from composer_lossguard.policy.spikes import DEFAULT_THRESHOLD, DEFAULT_WINDOW

app = typer.Typer(
    help="A training guard for Composer and llm-foundry.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (LossGuardError, OSError) as error:
        typer.echo(f"lossguard: {printable(str(error))}", err=True)
        raise typer.Exit(1) from None


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Folder for the data, both runs and the report.")] = Path("lossguard-demo"),
) -> None:
    """Train a small model on 2 ranks with planted faults, guarded and unguarded."""
    from composer_lossguard.cli.demo.run import run_demo

    with _plain_errors():
        run_demo(out)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="The guard's folder, by default RUN_NAME/lossguard.")],
    html: Annotated[Path | None, typer.Option(help="Also write one self-contained page to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Explain a run's incidents."""
    from composer_lossguard.cli.report import page, summary, text

    with _plain_errors():
        run = summary.read_run(folder)
        if html is not None:
            page.write_page(run, html)
        if as_json:
            typer.echo(json.dumps(run.as_json()))
        else:
            text.show(run, html)


@app.command()
def scan(
    log: Annotated[Path, typer.Argument(help="Console log, CSV, TSV, JSON Lines or trainer_state.json; up to 1 GB.")],
    window: Annotated[str, typer.Option(help="As spikes.window.")] = f"{DEFAULT_WINDOW}ba",
    threshold: Annotated[str, typer.Option(help="As spikes.threshold.")] = str(DEFAULT_THRESHOLD),
    column: Annotated[str | None, typer.Option(help="The column or metric that holds the loss.")] = None,
    step_column: Annotated[str | None, typer.Option(help="The column or key that holds the step.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run the spike rule over an existing loss log."""
    from composer_lossguard.cli import scan as scanning
    from composer_lossguard.cli.logs import read_curve
    from composer_lossguard.cli.logs.columns import Wanted
    from composer_lossguard.options.sections import SpikeOptions
    from composer_lossguard.options.values import parse_options

    with _plain_errors():
        options = parse_options(SpikeOptions, "scan", {"window": window, "threshold": threshold})
        result = scanning.scan(read_curve(log, Wanted(column, step_column)), options)
        if as_json:
            typer.echo(json.dumps(result, allow_nan=False))
        else:
            scanning.show(result)
