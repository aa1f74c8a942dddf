# Sourced by the other scripts: `setup [EXTRA]` makes .venv, installs the project into it and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

setup() {
  local stamp="$root/.venv/.installed-${1:-base}" log="$root/.venv/install.log" wanted
  wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing megapos into $root/.venv; this happens once." >&2
    [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    if ! (cd "$root" && .venv/bin/python -m pip install --no-compile -c constraints.txt -e ".${1:+[$1]}") >"$log" 2>&1; then
      tail -n 20 "$log" >&2
      echo "The install failed; the whole log is in $log" >&2
      exit 1
    fi
    # pip would do this on one core. Some packages ship templates that are not valid Python.
    "$root/.venv/bin/python" -m compileall -qq -j 0 "$root/.venv/lib" >>"$log" 2>&1 || true
    echo "$wanted" >"$stamp"
  fi
  export PATH="$root/.venv/bin:$PATH"
}
