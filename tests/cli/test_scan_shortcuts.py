"""What makes `scan` and `report` quick gives the same result as the long way round."""

import math
import random
from pathlib import Path

import pytest

from composer_lossguard.checks.logs import divergence, tables
from composer_lossguard.checks.logs.columns import Wanted
from composer_lossguard.checks.logs.curve import Curve
from composer_lossguard.checks.logs.reading import read_curve
from composer_lossguard.checks.trend import Trend

ROWS = "".join(f"{step},{3 - step / 100},1.5,0.001\n" for step in range(40))
HEADER = "step,loss,grad_norm,lr\n"
TABLES = {
    "plain": HEADER + ROWS,
    "values that are not finite": HEADER + ROWS + "40,nan,inf,0\n41,-inf,1e300,nan\n",
    "a column of text": "note," + HEADER + "".join(f"fine,{row}" for row in ROWS.splitlines(keepends=True)),
    "a comment among text": "note," + HEADER + "fine,1,3,1,1\n# left out,2,9,1,1\nfine,3,3,1,1\n",
    "a resume": HEADER + ROWS + "20,2.5,1.5,0.001\n",
    "thousands": "step;loss\n1.200;3.0\n1.300;2.9\n",
    "a step that no float holds": f"step,loss\n1,3.0\n{2**53 + 1},2.9\n",
    "torn": "step,loss\n1,2.5e-05\n2,2.5",
    "one row": "step,loss\n7,3.0\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_that_is_read_at_once(name, monkeypatch):
    def content():
        curve = read_curve(Path("log"), Wanted())
        return repr(list(curve.rows())), curve.notes

    Path("log").write_text(TABLES[name])
    at_once = content()
    monkeypatch.setattr(tables._Table, "read_at_once", lambda *_: False)
    assert at_once == content()


def wandering_curve(seed):
    """Return a noisy curve that falls, and then may rise, at any level above or below 0."""
    chance = random.Random(seed)
    offset = chance.choice([-6, -2, 0, 2])
    noise = chance.choice([0.001, 0.05, 0.5])
    slope = chance.choice([0, 0.005, 0.02, 0.1])
    curve = Curve("loss")
    for step in range(chance.randrange(5, 150)):
        loss = offset + 3 / (1 + step / 10) + slope * max(0, step - 60) + chance.gauss(0, noise)
        curve.add(step, math.nan if step % 17 == 3 else loss)
    return curve


def test_a_curve_that_ends_near_its_lowest_has_no_lasting_rise():
    curves = [wandering_curve(seed) for seed in range(300)]
    reasons = [divergence._describe_lasting_rise(curve) for curve in curves]
    assert [divergence.why_diverged(curve) for curve in curves] == reasons
    assert any(reasons) and any(divergence._ends_near_its_lowest(curve.losses) for curve in curves)


@pytest.mark.parametrize("seed", range(5))
def test_the_final_level_and_noise_need_only_the_last_values(seed):
    losses = wandering_curve(seed).losses
    whole = Trend()
    for loss in losses:
        whole.observe(loss)
    final = divergence.final_trend(losses)
    assert (final.level, final.noise) == pytest.approx((whole.level, whole.noise), nan_ok=True)
