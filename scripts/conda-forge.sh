# shellcheck shell=bash
# For the test scripts to source: environments from conda-forge, each made once under target/tmp.

tools=$(realpath -m "${CARGO_TARGET_DIR:-target}")/tmp

# from_conda_forge FOLDER PACKAGE...
from_conda_forge() {
    [ ! -e "$tools/$1/is-whole" ] || return 0
    command -v micromamba >/dev/null && mkdir -p "$tools/conda-home" && rm -rf "${tools:?}/$1" &&
        HOME=$tools/conda-home micromamba create --yes --quiet --no-rc --root-prefix "$tools/conda-home" \
            --prefix "$tools/$1" --override-channels --channel conda-forge "${@:2}" &&
        cp "$(command -v micromamba)" "$tools/$1/bin/micromamba" && touch "$tools/$1/is-whole"
}

with_torch() {
    from_conda_forge python pytorch-cpu lightning hydra-core uv pip setuptools
}
