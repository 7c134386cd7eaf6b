# Shared by `start` and `test`. `install_pinned serve|dev` installs that file of requirements/ and Rilievo into .venv.
root=$(cd "$(dirname "$0")/.." && pwd)
venv="$root/.venv"

check_platform() {
    "$1" "$root/scripts/check_platform.py"
}

find_python() {
    first_error=
    for python in ${PYTHON:-} python3 python python3.14 python3.13 python3.12 python3.11; do
        command -v "$python" >/dev/null || continue
        error=$(check_platform "$python" 2>&1) && return
        first_error=${first_error:-$error}
    done
    echo "${first_error:-Rilievo needs Python 3.11 to 3.14. Install it, or set PYTHON to its path.}" >&2
    exit 1
}

ensure_venv() {
    if ! check_platform "$venv/bin/python" 2>/dev/null; then
        find_python
        "$python" -m venv --clear "$venv" >&2
    fi
    "$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$venv/bin/python" -m ensurepip >&2
}

install_pinned() {
    # The stamp records the checkout path and the requirements checksum of the last install. A match skips the install.
    stamp="$venv/installed-$1"
    expected_stamp="$root $(cat "$root/pyproject.toml" "$root/requirements/$1.txt" | cksum)"
    if [ -x "$venv/bin/python" ] && [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$expected_stamp" ]; then
        return
    fi
    ensure_venv
    echo "Installing Rilievo's dependencies into $venv. This happens once, and takes a minute or two." >&2
    # The files pin everything, so pip has nothing to resolve. It writes bytecode now, as Python may be set not to.
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
        --requirement "$root/requirements/$1.txt" --editable "$root" >&2
    echo "Fetching the networks' weights." >&2
    "$venv/bin/rilievo" weights >/dev/null
    echo "$expected_stamp" >"$stamp"
    echo "Installed. The first start also compiles Rilievo's kernels, so it is slower than the rest." >&2
}
