"""Times `lossguard scan` and `lossguard report` on large made-up files: python -m benchmarks.cli_speed"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORMATS = {
    "CSV": ("step,loss\n", "{step},{loss:.4f}\n"),
    "CSV with decimal commas": ("step;loss\n", "{step};{comma}\n"),
    "JSON Lines": ("", '{{"step": {step}, "loss": {loss:.4f}, "lr": 0.001}}\n'),
    "console log": ("", "[batch={step}/9]:\n\t Train time/batch: {step}\n\t Train loss/train/total: {loss:.4f}\n"),
}


def seconds(*arguments: object) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "composer_lossguard", *map(str, arguments)], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.1f} s"


def main(folder: Path) -> None:
    chance = random.Random(0)
    losses = [chance.gauss(3, 0.05) for _ in range(1_000_000)]
    for name, (header, row) in FORMATS.items():
        times = []
        for count in (250_000, 1_000_000):
            rows = (
                row.format(step=i, loss=x, comma=f"{x:.4f}".replace(".", ",")) for i, x in enumerate(losses[:count])
            )
            (folder / "log").write_text(header + "".join(rows))
            times.append(f"{count} rows in {seconds('scan', folder / 'log', '--json')}")
        print(f"scan, {name}: {', '.join(times)}")
    for count in (1, 100_000):
        with (folder / "incidents.jsonl").open("w") as log:
            for batch in range(count):
                detail = {"rank": batch % 64, "host": f"node-{batch % 8}", "microbatch": 0, "term": "total"}
                record = {"batch": 5 * batch, "cause": "nonfinite_loss", "action": "skip", "ranks": [batch % 64]}
                print(json.dumps({**record, "message": f"batch {5 * batch} skipped", "details": [detail]}), file=log)
        print(f"report --html, {count} incidents: {seconds('report', folder, '--html', folder / 'page.html')}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
