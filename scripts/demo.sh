#!/usr/bin/env bash
# Builds the environment and runs `lossguard demo`. Arguments go to the demo.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment foundry
exec lossguard demo "$@"
