#!/usr/bin/env bash
# Builds the environment and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment dev
cd "$root"
scripts/get_megablocks.sh
exec pytest -n 2 "$@"
