"""The manual agrees with the code: its YAML and commands parse, and its links and paths lead somewhere."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import inspect
import json
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import typer
import yaml
from composer.cli.launcher import _get_parser
from llmfoundry.utils.config_utils import TrainConfig
from typer.testing import CliRunner

from composer_lossguard import LossGuard, LossSanitizer, MoEBalancer, MoEMonitor, OptionError
from composer_lossguard.cli.app import app
from composer_lossguard.data.quarantine import read_quarantine
from composer_lossguard.options.sections import (
    CALLBACK_OPTIONS,
    IN_A_PASS,
    IN_THE_STATE,
    LASTING,
    Fault,
    GuardOptions,
)
from composer_lossguard.options.values import parse_options, subsection
from composer_lossguard.reporting.causes import Action, Cause
from composer_lossguard.reporting.incidents import Incident
from tests.support.tools import ROOT
from tests.test_public_interface import METRICS

DOCS = ROOT / "docs"
PACKAGE = ROOT / "composer_lossguard"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
REFERENCE = (DOCS / "reference.md").read_text()
COMMANDS = typer.main.get_command(app).commands
TRAINING_KEYS = {field.name for field in dataclasses.fields(TrainConfig)}
MODEL_KEYS = {"moe_loss_weight", "output_router_logits", "rope_impl", "top_k"}
# The changelog quotes this to say that it is refused.
REFUSED_SETTING = "skip_window: 100%"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(text, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)
    return [content for found_language, content in fenced if found_language == language]


def code_spans(text):
    prose = re.sub(r"^```.*?^```", "", text, flags=re.M | re.S)
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]


# What the reference must list


def leaves(section, prefix=""):
    """Yield each option's dotted name, its default as YAML spells it, and its line of help."""
    for name, field in section.model_fields.items():
        if inner := subsection(field.annotation):
            yield from leaves(inner, f"{prefix}{name}.")
        else:
            default = "required" if field.is_required() else json.dumps(field.default).strip('"')
            help_line = re.search(rf'^    {name}: .*?"""(.*?)"""', inspect.getsource(section), re.M | re.S)[1]
            yield prefix + name, default, help_line


def option_rows(callback):
    """Yield the name, the values and the meaning of each option in a callback's table."""
    table = REFERENCE.split(f"### `{callback}`")[1].split("\n##")[0]
    for name, values, meaning in re.findall(r"^\| `([\w.]+)` \| (.*?) \| (.*?) \|$", table, re.M):
        yield name, values.replace("`", "").split(", "), meaning


@pytest.mark.parametrize("callback", sorted(CALLBACK_OPTIONS.keys() - {"loss_sanitizer"}))
def test_every_option_is_listed_with_its_default_and_help(callback):
    listed = [(name, values[0].removesuffix("ba"), meaning) for name, values, meaning in option_rows(callback)]
    assert listed == list(leaves(CALLBACK_OPTIONS[callback]))


def test_every_listed_value_is_accepted():
    for name, (_, *other_values), _ in option_rows("loss_guard"):
        for value in other_values:
            parse_setting(name, value)


def test_every_cause_is_listed():
    causes = REFERENCE.split("## Causes")[1].split("\n##")[0]
    mistakes = (DOCS / "diagnosis.md").read_text().split("## Silent mistakes")[1].split("\n##")[0]
    listed = re.findall(r"^\| `(\w+)`", causes + mistakes, re.M)
    assert sorted(listed) == sorted(cause.value for cause in Cause)


def test_every_metric_and_kind_of_fault_is_listed():
    names = {*METRICS, "moe/max_bias", *IN_A_PASS, *IN_THE_STATE, *LASTING}
    assert names <= set(code_spans(REFERENCE))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_listed(name):
    section = (DOCS / "commands.md").read_text().split(f"## lossguard {name}")[1].split("\n##")[0]
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts if flag.startswith("--")}
    assert set(re.findall(r"--\w[\w-]*", section)) == flags


@pytest.mark.parametrize("callback", [LossGuard, LossSanitizer, MoEBalancer, MoEMonitor])
def test_the_docstring_lists_exactly_the_options(callback):
    heads = re.findall(r"^ {8}(\w.*?\)):", callback.__doc__.split("Args:")[1], re.M)
    listed = {name for head in heads for name in re.findall(r"\w+", re.sub(r"\(.*?\)", "", head))}
    assert listed - {"on_incident"} == set(type(callback().options).model_fields)


# YAML, Python and stored formats


def parse_setting(dotted_key, value):
    """Parse a key of a training YAML, of a callback or of a fault, as the product does."""
    key, _, inner_key = dotted_key.partition(".")
    for part in reversed(inner_key.split(".") if inner_key else []):
        value = {part: value}

    if key == "callbacks":
        for name, options in value.items():
            parse_options(CALLBACK_OPTIONS[name], name, options)
    elif key in CALLBACK_OPTIONS:
        parse_options(CALLBACK_OPTIONS[key], key, value)
    elif key in Fault.model_fields:
        parse_options(Fault, "a fault", {"kind": "spike", "batch": 0, key: value})
    elif key not in TRAINING_KEYS | MODEL_KEYS:
        owners = [section for section in CALLBACK_OPTIONS.values() if key in section.model_fields]
        parse_options(owners[0] if owners else GuardOptions, "a callback", {key: value})


@each_page
def test_each_yaml_parses(page):
    text = page.read_text()
    snippets = blocks(text, "yaml")
    for span in code_spans(text):
        if span.startswith("callbacks."):
            snippets.append(span.replace("=", ": "))  # It is an override.
        elif re.match(r"[a-z_.]+: ", span) and span != REFUSED_SETTING:
            snippets.append(span)
    for snippet in snippets:
        for key, value in yaml.safe_load(snippet).items():
            parse_setting(key, value)


@pytest.mark.parametrize(("key", "value"), [("spiks", "skip"), ("rows.action", "keep"), ("moe_balancer.release", 1)])
def test_a_wrong_setting_would_be_noticed(key, value):
    with pytest.raises(OptionError):
        parse_setting(key, value)


def test_the_preset_stands_for_what_the_reference_shows():
    (snippet,) = blocks(REFERENCE, "yaml")
    preset = GuardOptions(preset="unattended")
    assert GuardOptions(**yaml.safe_load(snippet)) == preset.model_copy(update={"preset": "default"})


def test_the_python_example_builds_its_guard():
    (snippet,) = blocks((DOCS / "getting-started.md").read_text(), "python")
    with mock.patch("composer.Trainer") as trainer:
        exec(snippet, {})
    (guard,) = trainer.call_args.kwargs["callbacks"]
    assert guard.options.spikes.action == "clip"


def test_the_example_record_has_the_fields_of_a_real_one():
    (snippet,) = blocks(REFERENCE, "json")
    incident = Incident(Cause.NONFINITE_LOSS, "a loss is nan", ranks=[1]).decided(5, Action.SKIP)
    assert json.loads(snippet).keys() == incident.as_record(run="", start="").keys()


def test_the_example_quarantine_file_is_read():
    (snippet,) = blocks(REFERENCE, "")
    Path("bad.txt").write_text(snippet)
    assert [entry.sample for entry in read_quarantine(Path("bad.txt")).entries] == [37, 81733, None]


# Commands


def parse_lossguard(arguments):
    name, *rest = arguments
    if name.startswith("--"):
        assert CliRunner().invoke(app, arguments).exit_code == 0
    elif rest:
        COMMANDS[name].make_context(name, rest)
    else:
        assert name in COMMANDS


class Parsed(Exception):
    """Stops a benchmark once it has parsed its arguments."""


def parse_benchmark(arguments):
    flag, name, *rest = arguments
    assert flag == "-m" and name.startswith("benchmarks.")
    with mock.patch.dict(os.environ):  # A benchmark may set variables as it is imported.
        benchmark = importlib.import_module(name)
    if not hasattr(benchmark, "argparse"):
        assert rest == []
        return
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse_args(parser, rest)
        raise Parsed

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop), pytest.raises(Parsed):
        benchmark.main()


def parse_pip(arguments):
    verb, target = arguments
    extras = re.fullmatch(r"\.(?:\[(.*)\])?", target)[1]
    assert verb == "install"
    if extras:
        assert set(extras.split(",")) <= set(
            importlib.metadata.metadata("composer-lossguard").get_all("Provides-Extra")
        )


def parse_launch(arguments):
    launch = _get_parser().parse_args(arguments)
    verb, path, *_ = launch.training_script_args
    assert (launch.command_mode, launch.training_script, verb) == (True, "llmfoundry", "train")
    assert (ROOT / "lossguard-demo" / path).resolve().is_file()  # The examples run in the demo's folder.


def parse_cd(arguments):
    (out,) = COMMANDS["demo"].params
    assert arguments == [str(out.default)]


def parse_pytest(arguments):
    if arguments[:1] == ["-m"]:
        assert f'"{arguments[1]}: ' in (ROOT / "pyproject.toml").read_text()
    else:
        assert all((ROOT / path).exists() for path in arguments)


PARSERS = {
    "lossguard": parse_lossguard,
    "python": parse_benchmark,
    "pip": parse_pip,
    "composer": parse_launch,
    "cd": parse_cd,
    "pytest": parse_pytest,
    "scripts/test.sh": parse_pytest,
}


@each_page
def test_each_command_parses(page):
    text = page.read_text()
    lines = "".join(blocks(text, "bash")).splitlines()
    lines += [span for span in code_spans(text) if span.startswith(tuple(f"{program} " for program in PARSERS))]
    for line in filter(None, lines):
        program, *arguments = shlex.split(line.removeprefix("CUDA_VISIBLE_DEVICES= "), comments=True)
        if "/" in program:
            assert os.access(ROOT / program, os.X_OK), line
        if arguments or "/" not in program:
            PARSERS[program](arguments)


def test_the_workflow_runs_the_ci_script():
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "ci.yml").read_text())
    (script,) = [step["run"] for step in workflow["jobs"]["test"]["steps"] if "run" in step]
    assert script == ".ci/run" and os.access(ROOT / script, os.X_OK)


# Links and paths


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@each_page
def test_each_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_each_page_is_linked_from_the_readme_or_the_guide():
    links = (ROOT / "README.md").read_text() + (ROOT / "CONTRIBUTING.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in links] == []


@each_page
def test_each_path_that_is_named_exists(page):
    for span in code_spans(page.read_text()):
        is_path = re.fullmatch(r"[\w./]+(\.py|\.sh|\.md|\.txt|/)", span)
        if is_path and not span.startswith("lossguard/"):  # That is the log's folder, or a prefix of metrics.
            assert (ROOT / span).exists() or (PACKAGE / span).exists(), span


def test_each_page_that_the_source_points_at_exists():
    sources = [*PACKAGE.rglob("*.py"), ROOT / "pyproject.toml"]
    pointers = {found for path in sources for found in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", path.read_text())}
    assert pointers
    for name, anchor in pointers:
        assert (ROOT / name).exists(), name
        assert not anchor or anchor in anchors(ROOT / name), f"{name}#{anchor}"
