"""What Composer's console logger and file logger print, with anything else in between."""

import re

from composer_lossguard.cli.logs.columns import Curve, Wanted, parse_value

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_HEADER = r"(\[epoch=\d+\])?\[(batch|token|sample)=(\d+)/[^\]\s]*\]:"
_CONSOLE_NAME = re.compile(r"Train (\S+): ")
_FILE_LINE = re.compile(r"\[metric\]\[batch=(\d+)\]: (\S+): (\S+)")


def recognises(text: str) -> bool:
    return "[metric][batch=" in text or ("Train " in text and re.search(r"=\d+/[^\]\s]*\]:", text) is not None)


def read(text: str, wanted: Wanted) -> Curve:
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "[metric][batch=" not in text:
        return _read_console(text, wanted)
    curve = Curve(wanted.choose_loss(list(dict.fromkeys(line[2] for line in _FILE_LINE.finditer(text)))))
    for line in _FILE_LINE.finditer(text):
        if line[2] == curve.name:
            _add(curve, int(line[1]), line[3])
    return curve


def _read_console(text: str, wanted: Wanted) -> Curve:
    curve = Curve(wanted.choose_loss(list(dict.fromkeys(name[1] for name in _CONSOLE_NAME.finditer(text)))))
    clock = re.compile(r"Train time/batch: (\d+)")
    header = re.compile(_HEADER)
    start = 0
    for line in re.finditer(rf"Train {re.escape(curve.name)}: (\S+)", text):
        # Composer logs the clock before the loss. The header counts finished batches, so it is one ahead.
        clocks = clock.findall(text, start, line.start())
        headers = [] if clocks else header.findall(text, start, line.start())
        if clocks:
            _add(curve, int(clocks[-1]), line[1])
        elif headers and headers[-1][:2] == ("", "batch"):
            _add(curve, int(headers[-1][2]) - 1, line[1])
        elif headers:
            _add(curve, None, line[1])
        else:
            curve.unreadable += 1
        start = line.end()
    return curve


def _add(curve: Curve, step: int | None, cell: str) -> None:
    try:
        if (value := parse_value(cell.rstrip(","))) is not None:
            curve.add(step, value)
    except ValueError:
        curve.unreadable += 1  # another process wrote into the line
