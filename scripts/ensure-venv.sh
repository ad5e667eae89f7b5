#!/bin/sh
# Create .venv with the Python version in .python-version, or with $PYTHON if that is set.
# An existing .venv is kept if it matches. The Makefile runs this before every target.
#
# uv only downloads a missing interpreter. Packages are installed with pip, which follows the user's pip
# configuration (mirror, certificates) and compiles bytecode.
set -eu
CDPATH= cd "$(dirname "$0")/.."

version=$(cat .python-version)
# Written last, so it marks a complete environment. It holds the .python-version that was current then.
stamp=.venv/python-version

fail() {
    printf '%s\n' "$@" >&2
    exit 2
}

get_version() {
    "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
}

# Print the interpreter behind the command $1, which may be a pyenv shim or in a virtual environment.
# Fail unless it is recent enough and can create an environment with pip.
resolve_interpreter() {
    "$1" -c 'import ensurepip, sys, venv
if sys.version_info < tuple(map(int, sys.argv[1].split("."))): sys.exit(1)
print(sys._base_executable)' "$version" 2>/dev/null
}

# Print every executable on PATH that has one of the given names: a broken shim can hide a working one.
list_commands() (
    IFS=:
    for name; do
        for directory in $PATH; do
            if [ -x "$directory/$name" ]; then echo "$directory/$name"; fi
        done
    done
)

find_installed_python() {
    list_commands "python$version" python3 python | while read -r candidate; do
        if [ "$(get_version "$candidate")" = "$version" ] && resolve_interpreter "$candidate"; then break; fi
    done | grep .
}

# Install uv into .tools with any Python that has pip or ensurepip.
bootstrap_uv() (
    tools=$PWD/.tools
    # In this directory a pyenv shim would fail, since it reads .python-version.
    cd /
    export PIP_ROOT_USER_ACTION=ignore
    list_commands python3 python | while read -r candidate; do
        rm -rf "$tools/venv" "$tools/uv"
        if ! "$candidate" -m pip --version >/dev/null 2>&1; then
            "$candidate" -m venv "$tools/venv" >/dev/null 2>&1 || continue
            candidate=$tools/venv/bin/python
        fi
        "$candidate" -m pip install --quiet --only-binary :all: --target "$tools/uv" uv >&2 </dev/null && break
    done
)

download_python() {
    uv=$(command -v uv) && "$uv" --version >/dev/null 2>&1 || uv=.tools/uv/bin/uv
    "$uv" --version >/dev/null 2>&1 || bootstrap_uv
    "$uv" --version >/dev/null 2>&1 || return
    # The system's certificates include those of a proxy that inspects TLS.
    UV_SYSTEM_CERTS=1 "$uv" python install --no-bin "$version" >&2 || return
    resolve_interpreter "$("$uv" python find --system --managed-python "$version")"
}

current_version=$(get_version .venv/bin/python) || current_version=none
if [ -n "${PYTHON:-}" ]; then
    python=$(resolve_interpreter "$PYTHON") ||
        fail "PYTHON=$PYTHON must be Python $version or newer, with the venv and ensurepip modules."
    expected_version=$(get_version "$python")
elif [ "$current_version" != none ] && [ "$(cat $stamp 2>/dev/null)" = "$version" ]; then
    expected_version=$current_version # An earlier PYTHON=... remains in effect.
else
    expected_version=$version
fi

# An environment that uv created has no pip, and may hold the user's packages.
if [ "$current_version" = "$expected_version" ] && [ ! -x .venv/bin/pip ]; then
    .venv/bin/python -m ensurepip --default-pip >/dev/null 2>&1 || true
fi

if [ "$current_version" != "$expected_version" ] || [ ! -x .venv/bin/pip ]; then
    if [ -z "${PYTHON:-}" ] && ! python=$(find_installed_python); then
        echo "No Python $version with ensurepip is on PATH. Downloading one with uv." >&2
        python=$(download_python) || fail "" \
            "Could not find or download Python $version. Do one of these, then run make again:" \
            "  - Install Python $version with its venv module (apt: python$version-venv)." \
            "  - Install uv, or pip for python3 (apt: python3-pip), so that make can download it." \
            "    Without internet access, set UV_PYTHON_INSTALL_MIRROR." \
            "  - Name an interpreter, $version or newer: make PYTHON=/path/to/python"
    fi
    echo "Creating .venv with $python" >&2
    [ ! -e .venv ] || echo "This deletes the old .venv. Reinstall any packages that you added to it." >&2
    rm -rf .venv
    "$python" -m venv .venv
fi
[ "$(cat $stamp 2>/dev/null)" = "$version" ] || echo "$version" >$stamp

# pip writes INSTALLER after a package's files and scripts. Without it the install was interrupted, yet pip
# would count the package as installed.
for metadata in .venv/lib/python*/site-packages/*.dist-info; do
    [ -e "$metadata/INSTALLER" ] || rm -rf "$metadata"
done
