"""Logs as people really save them give the clean file's result, or a message that names the cause."""

import gzip
import json
import math
import random
from pathlib import Path

import pytest
from composer.loggers import ConsoleLogger, FileLogger
from typer.testing import CliRunner

from composer_lossguard.cli import logs
from composer_lossguard.cli.app import app
from composer_lossguard.cli.logs.columns import Wanted
from tests.support.training import Recording, fault, train

_noise = random.Random(0)
CURVE = [(10 * index, round(3 + _noise.gauss(0, 0.02), 4)) for index in range(200)]
CURVE[120], CURVE[150] = (1200, 4.5), (1500, math.nan)
FLAGGED = [1200, 1500]


def scan(content, *flags):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return CliRunner().invoke(app, ["scan", "log", *flags])


def table(header, row, curve=CURVE):
    return header + "\n" + "".join(row.format(step=step, loss=loss) + "\n" for step, loss in curve)


def lines(make):
    return "".join(json.dumps(make(step, loss)) + "\n" for step, loss in CURVE)


CLEAN = table("step,loss", "{step},{loss}")
TRAINER_STATE = {
    "log_history": [
        *({"loss": loss, "grad_norm": 1.0, "epoch": 0.1, "step": step} for step, loss in CURVE),
        {"eval_loss": 3.0, "step": 1990},
        {"train_loss": 3.0, "step": 1990},
    ]
}
SAME = {
    "clean": CLEAN,
    "tsv": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": table("step,loss", '{step},"{loss}"').replace(".", ","),
    "thousands": table("step,loss", '"{step:,}",{loss}'),
    "german thousands": table("step;loss", "{step:_};{loss}").replace(".", ",").replace("_", "."),
    "steps as floats": table("step,loss", "{step:.3f},{loss}"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": table("step,loss,note", "{step},{loss},é").replace("\n", "\r\n").encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Training loss, run 5\nExported,2026\n\n" + CLEAN,
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "letter case": CLEAN.replace("step,loss", " STEP , Train Loss (nats)"),
    "empty cells": table("step,loss,eval_loss", "{step},{loss},\n{step},,9.0"),
    "index column": table(",step,loss", "7,{step},{loss}"),
    "resumed": table("step,loss", "{step},{loss}", [*CURVE[:90], (900, 99.0), *CURVE[60:]]),
    "joined files": table("step,loss", "{step},{loss}", CURVE[:30]) + table("step,loss", "{step},{loss}", CURVE[30:]),
    "newest first": table("step,loss", "{step},{loss}", CURVE[::-1]),
    "footer": CLEAN + "Average,3.01\n",
    "torn": CLEAN + "2000,3.0e",
    "w&b": table(
        '"Step","a - _step","a - loss/train/total","a - loss/train/total__MIN","a - loss/train/total__MAX"',
        '"{step}","0","{loss}","0","9"',
    ),
    "mlflow": table("run_id,key,value,step,timestamp", "r,lr,0.1,{step},1\nr,loss/train/total,{loss},{step},1"),
    "tensorboard": table("Wall time,Step,Value", "1.7e9,{step},{loss}"),
    "tensorboard json": json.dumps([[1.7e9, step, loss] for step, loss in CURVE]),
    "json lines": lines(lambda step, loss: {"step": step, "loss": loss}) + '{"step": 20',
    "nested json lines": lines(lambda step, loss: {"_step": step, "train": {"loss": str(loss)}, "val": {"loss": 1}}),
    "trainer_state.json": json.dumps(TRAINER_STATE, indent=2),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_curve_gives_the_same_result(name):
    result, clean = (json.loads(scan(content, "--json").stdout) for content in (SAME[name], CLEAN))
    assert (result["flagged"], result["steps"]) == (clean["flagged"], 200)
    assert [row["step"] for row in result["flagged"]] == FLAGGED


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("step,loss\n", "no row of column names with numbers"),
        ("0,3.0\n1,2.9\n", "no row of column names"),
        ("step,accuracy\n0,0.5\n", "Choose one with --column: 'step', 'accuracy'"),
        ("Step,a - loss,b - loss\n0,3,3\n", "several columns that could be the loss"),
        ("run,key,value,step\na,loss,3,0\nb,loss,3,0\n", "'a - loss', 'b - loss'"),
        ("step,loss\n0,3.0\n1,oops\n2,2.9\n", "'oops' in row 3"),
        ("step,loss\n0,3,5\n1,3,4\n", "decimal commas"),
        (table("step,value", "{step},{loss}\n{step},0.001"), "several values of 'value' for most steps"),
        (table("batch,loss", "{step},{loss}", CURVE[:20] * 5), "restart in each epoch"),
        ("step,loss\n0.5,3.0\n", "no whole number"),
        ('{\n "log_history": [\n  {"loss": 3', "not valid JSON"),
        (b"PK\x03\x04....", "Save it as CSV"),
        (b"\x18\0\0\0brain.Event:2", "TensorBoard event file"),
        (bytes(range(256)), "not a text file"),
        (gzip.compress(CLEAN.encode())[:50], "damaged gzip"),
    ],
    # Not the content: gzip stamps it with the time, and workers must collect the same ids.
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_says_why(content, words):
    result = scan(content)
    assert result.exit_code == 1 and words in result.stderr


def test_a_missing_file():
    assert "nowhere.csv does not exist" in CliRunner().invoke(app, ["scan", "nowhere.csv"]).stderr


def test_the_size_limit(monkeypatch):
    with open("huge.csv", "wb") as file:
        file.truncate(logs.MAX_BYTES + 1)
    assert "limit of 1 GB" in CliRunner().invoke(app, ["scan", "huge.csv"]).stderr
    monkeypatch.setattr(logs, "MAX_BYTES", 2000)
    assert "limit" in scan(gzip.compress(b"0" * 100_000)).stderr


def test_flags():
    def steps(content, *flags):
        return [row["step"] for row in json.loads(scan(content, "--json", *flags).stdout)["flagged"]]

    assert (
        steps(table("t,a - loss,b - loss", "{step},1,{loss}"), "--column", "B - loss", "--step-column", "t") == FLAGGED
    )
    assert steps(CLEAN, "--threshold", "1e3") == [1500]
    assert steps(table("step,loss", "{step},{loss}", CURVE[100:140])) == []
    assert steps(table("step,loss", "{step},{loss}", CURVE[100:140]), "--window", "32ba") == [1200]
    assert "'window' accepts" in scan(CLEAN, "--window", "2").stderr


def test_text_output_exits_0_and_keeps_names_as_text():
    result = scan(table("step,[red]loss\x1b[2J", "{step},{loss}"))
    assert result.exit_code == 0 and "\x1b" not in result.stdout
    assert "2 of 200 steps of '[red]loss" in result.stdout and "1200" in result.stdout


@pytest.mark.parametrize("duration", ["8ba", "1ep", "64sp"])
def test_what_composer_really_prints(duration):
    with open("console.log", "w") as stream:
        loggers = [
            Recording(),
            ConsoleLogger(stream=stream),
            FileLogger("file.log", capture_stdout=False, capture_stderr=False),
        ]
        run = train(guard={}, faults=[fault("nan_loss", 5)], loggers=loggers, max_duration=duration)
    Path("prefixed.log").write_text(
        "".join(f"\x1b[32m12:00:01\x1b[0m {line}" for line in Path("console.log").read_text().splitlines(True))
    )
    for name in ("console.log", "prefixed.log", "file.log"):
        values = logs.read_curve(Path(name), Wanted()).values
        assert values == pytest.approx(dict(enumerate(run.losses)), abs=1e-4, nan_ok=True)
