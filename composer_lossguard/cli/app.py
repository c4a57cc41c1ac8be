"""The commands and their flags. Each imports what it needs when it runs, to keep the start quick."""

import gc
import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from composer_lossguard import __version__
from composer_lossguard.errors import LossGuardError
from composer_lossguard.options import DEFAULT_THRESHOLD, DEFAULT_WINDOW
from composer_lossguard.utils.text import printable

app = typer.Typer(
    help="A training guard for Composer and llm-foundry.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Html = Annotated[Path | None, typer.Option(help="Also write one self-contained page to this file.")]
QuarantineFile = Annotated[Path | None, typer.Option(help="Add the bad samples to this file, for rows.quarantine.")]


def _show_version(is_asked: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if is_asked:
        typer.echo(f"lossguard {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Take the flags that come before the command."""


def _say_written(what: object) -> None:
    """Say what was written to a file. This goes to standard error, so that the output of `--json` stays JSON."""
    typer.echo(printable(f"Wrote {what}"), err=True)


@contextmanager
def _plain_errors(exit_code: int = 1) -> Iterator[None]:
    """Turn an error that the user can fix into one line and an exit code, with no traceback."""
    try:
        yield
    except BrokenPipeError:  # Typer exits quietly when the reader of a pipe has gone.
        raise
    except (LossGuardError, OSError) as error:
        typer.echo(f"lossguard: {printable(str(error))}", err=True)
        raise typer.Exit(exit_code) from None


@contextmanager
def _loading_for_good() -> Iterator[None]:
    """Keep the garbage collector off what is loaded here. It lives until the exit, and walking it takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Folder for the data, the runs and the reports.")] = Path("lossguard-demo"),
) -> None:
    """Train a small MoE at weight 0, and a model at far too high a rate, with the plugin and without."""
    from composer_lossguard.cli.demo.run import run_demo

    with _plain_errors():
        run_demo(out)


@app.command()
def report(
    folder: Annotated[
        str, typer.Argument(help="The guard's folder, by default RUN_NAME/lossguard, or its remote copy.")
    ],
    html: Html = None,
    as_json: AsJson = False,
    quarantine: QuarantineFile = None,
) -> None:
    """Say how a run went, and why."""
    from composer_lossguard.cli.report import samples, summary, text
    from composer_lossguard.data.quarantine import write_quarantine

    with _plain_errors(), tempfile.TemporaryDirectory() as downloads:
        is_remote = "://" in folder or folder.startswith("dbfs:")
        with _loading_for_good():
            if is_remote:
                from composer_lossguard.libraries.object_stores import download_folder

                download_folder(folder, Path(downloads))
                run = summary.read_run(Path(downloads), label=folder)
            else:
                run = summary.read_run(Path(folder))

        if html is not None:
            from composer_lossguard.cli.report.page import write_page

            write_page(run, html)
            _say_written(html)
        if quarantine is not None:
            entries = samples.to_quarantine(run.entries)
            count = write_quarantine(quarantine, run.about.get("dataset"), entries)
            _say_written(f"{count} new samples to {quarantine}")
        if as_json:
            typer.echo(json.dumps(run.as_json()))
        else:
            text.show(run)


@app.command()
def check(
    train_yaml: Annotated[Path, typer.Argument(help="The YAML that `llmfoundry train` gets.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="KEY=VALUE, as for `llmfoundry train`.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Read only this many samples, from the start.")] = None,
    find: Annotated[list[str] | None, typer.Option(help="Also list the samples that have this fingerprint.")] = None,
    quarantine: QuarantineFile = None,
    as_json: AsJson = False,
) -> None:
    """Check a training YAML and its data before launch. It exits 1 if it finds an error, and 2 if it cannot tell."""
    with _plain_errors(exit_code=2):
        if find_spec("llmfoundry") is None:
            raise LossGuardError(
                "check reads llm-foundry's datasets. Install composer-lossguard with its foundry extra"
            )
        # What the libraries print and warn of would bury the result.
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from composer_lossguard.cli.check.training_yaml import read_training_yaml

            # A YAML that cannot be read is refused before llm-foundry is imported, which takes most of the time.
            config = read_training_yaml(train_yaml, overrides or [])
            with _loading_for_good():
                from composer_lossguard.cli.check import run, text

            result = run.check(config, limit, find or [])

        if quarantine is not None:
            count = run.quarantine(result, quarantine)
            _say_written(f"{count} new samples to {quarantine}")
        if as_json:
            typer.echo(json.dumps(result.as_json()))
        else:
            text.show(result)
    if result.has_errors:
        raise typer.Exit(1)


@app.command()
def scan(
    log: Annotated[
        Path, typer.Argument(help="A text, CSV or JSON log, or a folder of the guard, MLflow or TensorBoard.")
    ],
    window: Annotated[str, typer.Option(help="As spikes.window.")] = f"{DEFAULT_WINDOW}ba",
    threshold: Annotated[str, typer.Option(help="As spikes.threshold.")] = str(DEFAULT_THRESHOLD),
    column: Annotated[str | None, typer.Option(help="The column or metric that holds the loss.")] = None,
    step_column: Annotated[str | None, typer.Option(help="The column or key that holds the step.")] = None,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Judge a loss log that you already have, by the rules of training."""
    from composer_lossguard.checks.logs.columns import Wanted
    from composer_lossguard.checks.logs.reading import read_curve
    from composer_lossguard.checks.logs.scan import scan as scan_curve
    from composer_lossguard.cli import scan_text
    from composer_lossguard.options.sections import SpikeOptions
    from composer_lossguard.options.values import parse_options

    with _plain_errors():
        options = parse_options(SpikeOptions, "scan", {"window": window, "threshold": threshold})
        curve = read_curve(log, Wanted(loss=column, step=step_column))
        result = scan_curve(curve, options)
        if html is not None:
            from composer_lossguard.cli.report.page import write_scan_page

            write_scan_page(curve, result, str(log), html)
            _say_written(html)
        if as_json:
            typer.echo(json.dumps(result, allow_nan=False))
        else:
            scan_text.show(result)
