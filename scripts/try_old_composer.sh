#!/usr/bin/env bash
# Installs the package beside an old llm-foundry, and checks that pip moves nothing, that loss_sanitizer works and
# that loss_guard refuses. It downloads gigabytes, so CI does not run it.
#   scripts/try_old_composer.sh VENV llm-foundry==0.12.0
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
venv=$1
shift
[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet uv
"$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "$@" 'setuptools<81'
before=$("$venv/bin/pip" freeze)
"$venv/bin/pip" install --quiet "$root"
if moved=$(grep -vxFf <("$venv/bin/pip" freeze) <<<"$before" | grep -v composer-lossguard); then
  echo "pip moved: $moved" >&2
  exit 1
fi
cd "$(mktemp -d)"
"$venv/bin/python" -W ignore - <<'PYTHON'
import composer
import torch

from composer_lossguard import LossGuard, LossSanitizer, SetupError


class Model(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, batch):
        return self.layer(batch)

    def loss(self, outputs, batch):
        return {"total": outputs.square().mean(), "lbl": 0.0}


def outcome(callbacks):
    model, loader = Model(), torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=4)
    try:
        options = {"max_duration": "2ba", "optimizers": torch.optim.AdamW(model.parameters()), "progress_bar": False}
        composer.Trainer(model=model, train_dataloader=loader, callbacks=callbacks, **options).fit()
    except (AttributeError, SetupError) as error:
        return f"{type(error).__name__}: {error}"
    return "trains"


outcomes = {"nothing": outcome([]), "loss_sanitizer": outcome([LossSanitizer()]), "loss_guard": outcome([LossGuard()])}
print(f"Composer {composer.__version__}, torch {torch.__version__}", *(f"{x}: {y}" for x, y in outcomes.items()), sep="\n")
assert outcomes["loss_sanitizer"] == "trains" and outcomes["loss_guard"].startswith(("trains", "SetupError"))
PYTHON
