# Sourced by the other scripts. Builds .venv from the pinned constraints, and puts it first on PATH.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

use_environment() {
  local extra=$1 venv="$root/.venv" stamp
  stamp="$venv/installed-$extra-$(cat "$root/pyproject.toml" "$root/scripts/constraints.txt" | cksum | cut -d' ' -f1)"
  if [ ! -f "$stamp" ]; then
    local python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))'; then
      echo "llm-foundry needs Python 3.10 to 3.12. Name one, as in: PYTHON=python3.12 $0" >&2
      return 1
    fi
    echo "Installing into $venv (about 7 GB, once)..." >&2
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check -c "$root/scripts/constraints.txt" uv
    # Without bytecode, every import of llm-foundry can take half a minute.
    (cd "$root" && "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --compile-bytecode \
      -c scripts/constraints.txt -e ".[$extra]")
    touch "$stamp"
  fi
  export PATH="$venv/bin:$PATH"
}
