"""Logs as people really save them give the clean file's result, or a message that names the cause."""

import gzip
import json
import math
import random
import tracemalloc
from pathlib import Path

import pytest
from composer.loggers import ConsoleLogger, FileLogger
from torch.utils.tensorboard import SummaryWriter
from typer.testing import CliRunner

from composer_lossguard.checks.logs.columns import Wanted
from composer_lossguard.checks.logs.reading import read_curve
from composer_lossguard.cli.app import app
from tests.support.training import RecordingLogger, fault, train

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
    "torn, and written on": CLEAN.replace("\n500,", "\n500,3.0e-\n500,"),
    "zeros from a crash": CLEAN.replace("\n500,", "\n" + "\0" * 512 + "\n500,"),
    "trainer state in a code fence": f"```json\n{json.dumps(TRAINER_STATE, indent=2)}\n```\n",
    "text with steps that are not finite": table("step nan loss 3.0\nstep inf loss 3.0", "step {step} loss {loss}"),
    "w&b": table(
        '"Step","a - _step","a - loss/train/total","a - loss/train/total__MIN","a - loss/train/total__MAX"',
        '"{step}","0","{loss}","0","9"',
    ),
    "mlflow": table("run_id,key,value,step,timestamp", "r,lr,0.1,{step},1\nr,loss/train/total,{loss},{step},1"),
    "tensorboard": table("Wall time,Step,Value", "1.7e9,{step},{loss}"),
    "tensorboard json": json.dumps([[1.7e9, step, loss] for step, loss in CURVE]),
    "json lines": lines(lambda step, loss: {"step": step, "loss": loss}) + '{"step": 20',
    "nested json lines": lines(lambda step, loss: {"_step": step, "train": {"loss": str(loss)}, "val": {"loss": 1}}),
    "torn to a number": CLEAN + "2000,30",
    "a run called grad-norm": table('"Step","clip-grad-norm-1 - loss"', "{step},{loss}"),
    "mlflow's file": "".join(f"1700000000000 {loss} {step}\n" for step, loss in CURVE),
    "megatron": table(
        "> initializing",
        " [2025-01-01 10:00:00] iteration {step:8}/ 9000 | lr: 1.0E-04 | lm loss: {loss:E} | loss scale: 1.0 |",
    ),
    "torchtitan": table(
        "[titan] start",
        "[titan] 10:00:00,001 - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss:7}  tps: 1,234",
    ),
    "nanogpt": table("step 0: train loss 4.2, val loss 4.3", "iter {step}: loss {loss}, time 30.1ms, mfu 12.00%"),
    "llm.c": table("s:0 tel:11.0", "s:{step} trl:{loss} lr:0.0001 norm:1.5"),
    "hugging face's console": table("", "{{'loss': {loss}, 'grad_norm': 1.0, 'step': {step}, 'epoch': 0.1}}"),
    "progress bar": table("", 2 * "\rtrain 5%|# | {step}/2000 [00:01<00:02, 9.1ba/s, loss/train/total={loss}]"),
    "llama-factory": lines(lambda step, loss: {"current_steps": step, "total_steps": 2000, "loss": loss}),
    "step, split and value": table("0 val 11.0\n0 hella 0.25", "{step} train {loss}"),
    "the same under a header": table("step split value", "{step} train {loss}\n{step} val 9.0"),
    "a word between step and loss": table("step phase loss", "{step} warm {loss}"),
    "trainer_state.json": json.dumps(TRAINER_STATE, indent=2),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_curve_gives_the_same_result(name):
    result, clean = (json.loads(scan(content, "--json").stdout) for content in (SAME[name], CLEAN))
    assert [{key: x for key, x in row.items() if key != "lr"} for row in result["flagged"]] == clean["flagged"]
    assert (result["steps"], result["verdict"]) == (200, "spiky")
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
        ("0 val 3.0\n0 hella 0.25\n", "Choose one with --column: 'hella', 'val'"),
        ("step,loss\n0.5,3.0\n", "no whole number"),
        ('{\n "log_history": [\n  {"loss": 3', "not valid JSON"),
        (b"PK\x03\x04....", "Save it as CSV"),
        (b"\x18\0\0\0brain.Event:2", "TensorBoard event file"),
        (b"\x7fELF" + bytes(range(256)), "not a text file"),
        (gzip.compress(CLEAN.encode())[:50], "damaged gzip"),
    ],
    # Not the content: gzip stamps it with the time, and workers must collect the same ids.
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_says_why(content, words):
    result = scan(content)
    assert result.exit_code == 1 and words in result.stderr


def test_a_row_of_the_history_that_is_torn_anywhere_costs_only_itself():
    rows = [f"{batch},7.76e-05,1.5,0.001" for batch in range(40)]
    whole_loss = "20,7.76e-05,"
    torn_rows = [whole_loss[:length] for length in range(1, len(whole_loss))]
    for torn in [*torn_rows, "20,7.7\0\0.5,0.001", "20,7.76e-05,1\0\0" + rows[20]]:
        Path("history.csv").write_text("\n".join(["batch,loss,grad_norm,lr", *rows[:20], torn, *rows[21:], ""]))
        curve = read_curve(Path("history.csv"), Wanted())
        assert curve.values == {batch: 7.76e-05 for batch in range(40) if batch != 20}, torn
        assert curve.unreadable == 1


def test_a_missing_file():
    assert "nowhere.csv does not exist" in CliRunner().invoke(app, ["scan", "nowhere.csv"]).stderr


def falling(count, noise=0.02):
    chance = random.Random(1)
    return [2 + 3 / (1 + at / 20) + chance.gauss(0, noise) for at in range(count)]


def judged(losses, header="step,loss", more=lambda at: "", first=0):
    rows = "".join(f"{first + at},{loss}{more(at)}\n" for at, loss in enumerate(losses))
    return json.loads(scan(f"{header}\n{rows}", "--json").stdout)


LEVEL = [loss for _, loss in CURVE[:100]]


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        (falling(300), "healthy"),
        ([1.5, 1.3, *(x - 1.9 for x in LEVEL)], "healthy"),
        ([*falling(200), *[9] * 40, *falling(300)[240:]], "spiky"),
        ([x * 1.01 ** max(0, at - 150) for at, x in enumerate(falling(300))], "diverged"),
        ([1.4, 24, 20, 37, *(x + 5 for x in LEVEL[:12])], "diverged"),
        ([*falling(100), math.nan, math.nan, math.nan], "diverged"),
        (LEVEL, "flat"),
        (falling(20), "too_short"),
    ],
    ids=["falling", "a quick fine-tune", "recovered", "slowly", "early", "nan", "flat", "short"],
)
def test_the_verdict(losses, verdict):
    assert judged(losses)["verdict"] == verdict


def test_a_level_stretch_from_late_in_a_run_is_flat_only_at_a_rate_of_0():
    assert judged(LEVEL, first=5000)["verdict"] == "healthy"
    assert "rate is 0" in judged(LEVEL, "step,loss,lr", lambda at: ",0", first=5000)["reason"]


def test_the_gradient_norm_and_the_rate_are_judged_with_the_loss():
    result = judged(falling(200), "step,loss,grad_norm,lr", lambda at: f",{50 if at == 120 else 1},0.001")
    assert [(x["step"], x["signal"], x["lr"]) for x in result["flagged"]] == [(120, "grad_norm", 0.001)]
    assert result["too_early"] == {"rows": 32, "first_step": 0, "last_step": 31}


@pytest.mark.parametrize(("header", "row"), [("epoch,step,loss", "{0},{1},{2}"), ("step,loss", "{1},{2}")])
def test_steps_that_restart_in_each_epoch(header, row):
    rows = (row.format(at // 100, at % 100, loss + 2 * (at in (60, 230))) for at, loss in enumerate(falling(300)))
    result = json.loads(scan("\n".join([header, *rows]), "--json").stdout)
    assert [(x["epoch"], x["step"]) for x in result["flagged"]] == [(0, 60), (2, 30)] and result["steps"] == 300


def test_a_log_is_read_as_a_stream():
    Path("long").write_text(table("step,loss,note", "{step},{loss}," + "x" * 50_000))
    Path("long.json").write_text(
        json.dumps({"log_history": [{"step": at, "loss": x, "x": "x" * 200_000} for at, x in CURVE]})
    )
    for name in ("long", "long.json"):
        tracemalloc.start()
        assert len(read_curve(Path(name), Wanted()).steps) == 200
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < Path(name).stat().st_size / 3


def test_tensorboard_and_the_guards_own_folder():
    with SummaryWriter("board") as writer:
        for step, loss in CURVE:
            writer.add_scalar("loss/train/total", loss, step)
            writer.add_scalar("lr-AdamW/group0", 0.5, step)
    for path in ("board", next(Path("board").iterdir())):
        flagged = json.loads(CliRunner().invoke(app, ["scan", str(path), "--json"]).stdout)["flagged"]
        assert [(x["step"], x["lr"]) for x in flagged] == [(step, 0.5) for step in FLAGGED]
    train(3, guard={})
    assert CliRunner().invoke(app, ["scan", "run", "--html", "page.html"]).exit_code == 0
    assert "Too short" in Path("page.html").read_text()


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
            RecordingLogger(),
            ConsoleLogger(stream=stream),
            FileLogger("file.log", capture_stdout=False, capture_stderr=False),
        ]
        run = train(guard={}, faults=[fault("nan_loss", 5)], loggers=loggers, max_duration=duration)
    Path("prefixed.log").write_text(
        "".join(f"\x1b[32m12:00:01\x1b[0m {line}" for line in Path("console.log").read_text().splitlines(True))
    )
    Path("twice.log").write_text(2 * Path("console.log").read_text())  # as the launcher does after a crash
    for name in ("console.log", "prefixed.log", "file.log", "twice.log"):
        values = read_curve(Path(name), Wanted()).values
        assert values == pytest.approx(dict(enumerate(run.losses)), abs=1e-4, nan_ok=True)


@pytest.mark.parametrize(("lost_characters", "steps"), [(0, 8), (1, 7), (5, 7)])
def test_a_console_log_without_a_final_newline_keeps_its_last_loss_if_that_is_whole(lost_characters, steps):
    with open("console.log", "w") as stream:
        run = train(8, loggers=[RecordingLogger(), ConsoleLogger(stream=stream)])
    text = Path("console.log").read_text()
    end_of_last_loss = text.index("\n", text.rindex("loss/train/total"))
    Path("console.log").write_text(text[: end_of_last_loss - lost_characters])
    values = read_curve(Path("console.log"), Wanted()).values
    assert values == pytest.approx(dict(enumerate(run.losses[:steps])), abs=1e-4)


def verdict_of(text):
    Path("log.csv").write_text(text)
    return json.loads(CliRunner().invoke(app, ["scan", "log.csv", "--json"]).stdout)


def test_lightning_metrics_need_no_flag():
    rows = "".join(f"0,{step},,{5 - step / 50},\n" for step in range(100)) + "0,99,4.0,,3.1\n"
    assert verdict_of("epoch,step,train_loss_epoch,train_loss_step,val_loss\n" + rows)["column"] == "train_loss_step"


@pytest.mark.parametrize(("decay", "verdict"), [(0.99, "diverged"), (0.85, "healthy")])
def test_a_loss_that_drops_to_zero_has_diverged_and_one_that_falls_to_it_has_not(decay, verdict):
    rows = "".join(f"{step},{round(3 * decay**step, 4) if step < 80 else 0.0}\n" for step in range(100))
    assert verdict_of("step,loss\n" + rows)["verdict"] == verdict


NORMS = {
    "csv": ("step,loss,grad_norm", "{0},{1},{2}"),
    "long csv": ("key,value,step", "loss,{1},{0}\ngrad_norm,{2},{0}"),
    "json lines": ("", '{{"step": {0}, "loss": {1}, "grad_norm": {2}}}'),
    "text": ("", "step {0} | loss {1} | grad_norm {2}"),
}


def scan_norms(form, norm_at, losses=None):
    header, row = NORMS[form]
    rows = [row.format(step, loss, norm_at(step)) for step, loss in enumerate(losses or falling(200))]
    return json.loads(scan("\n".join([header, *rows, ""]), "--json").stdout)


@pytest.mark.parametrize("form", NORMS)
@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_gradient_norm_that_is_not_finite_is_flagged(form, value):
    spelled = json.dumps(float(value)) if form == "json lines" else value
    result = scan_norms(form, lambda step: spelled if step == 120 else 1.0)
    assert result["flagged"] == [{"step": 120, "kind": "nonfinite", "signal": "grad_norm", "value": value}]
    assert result["verdict"] == "spiky"


@pytest.mark.parametrize(("form", "gap"), [("csv", ""), ("csv", "n/a"), ("long csv", ""), ("json lines", "null")])
def test_a_gradient_norm_that_is_logged_now_and_then_is_left_alone(form, gap):
    assert scan_norms(form, lambda step: gap if step % 10 else 1.0)["verdict"] == "healthy"


def test_the_loss_is_still_judged_beside_a_nan_gradient_norm():
    rising = [*falling(100), *[9.0] * 50]
    assert scan_norms("csv", lambda step: "nan" if step >= 100 else 1.0, rising)["verdict"] == "diverged"


@pytest.mark.parametrize(
    "line",
    ["Epoch {epoch}/40\n100/100 [====] - 3s 30ms/step - loss: {loss:.4f}", "epoch {epoch}, step 100, loss {loss:.4f}"],
    ids=["progress bar", "pairs"],
)
def test_one_row_for_each_epoch_at_the_same_step(line):
    lines = [line.format(epoch=epoch, loss=loss) for epoch, loss in enumerate(falling(40))]
    result = json.loads(scan("\n".join(lines) + "\n", "--json").stdout)
    assert result["steps"] == 40 and "read as 40 epochs" in result["notes"][0]


def test_rows_that_are_left_out_are_counted_in_any_format():
    lines = [f"step {at // 3} loss {loss:.4f}" for at, loss in enumerate(falling(300))]
    result = json.loads(scan("\n".join(lines) + "\n", "--json").stdout)
    assert result["steps"] == 100 and "200 rows repeat a step" in result["notes"][0]


@pytest.mark.parametrize(
    ("header", "row", "gap"),
    [
        ("step,loss", "{step},{loss}", ""),
        ("key,value,step", "loss,{loss},{step}", ""),
        ("", '{{"step": {step}, "loss": {loss}}}', "null"),
        ("0 val 11.0", "{step} train {loss}", "-"),
        ("1700000000000 3.0 -1", "1700000000000 {loss} {step}", ""),
        ("", "[metric][batch={step}]: loss/train/total: {loss},", "None"),
    ],
    ids=["csv", "long csv", "json lines", "step, split and value", "mlflow's file", "file log"],
)
def test_rows_without_a_loss_are_counted_in_any_format(header, row, gap):
    curve = [*CURVE[:100], *((step, gap) for step, _ in CURVE[100:])]
    assert (
        "100 lines that hold no step and loss"
        in json.loads(scan(table(header, row, curve), "--json").stdout)["notes"][0]
    )


def test_a_record_past_the_limit_of_nesting_is_refused():
    line = '{"step": 1, "loss": 2, "more": ' + '{"a": ' * 300 + "1" + "}" * 301
    result = scan(f"{line}\n{line}\n")
    assert result.exit_code == 1 and "nested more than 30 deep" in result.stderr
