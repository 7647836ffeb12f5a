# Installs the dependencies that project/$1 lists, but not the project itself.
set -eu
cd "$(dirname "$0")/project"
export PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
python=$(command -v python)

# Tools get an environment of their own, which is removed with this folder.
tool() { "$python" -m venv --without-pip ../tool && pip --python ../tool install --quiet "$@"; }

case $1 in
uv.lock)
  tool uv
  ../tool/bin/uv export --quiet --frozen --no-dev --no-emit-workspace --python "$python" --output-file ../pinned.txt
  ../tool/bin/uv pip install --compile-bytecode --python "$python" --requirements ../pinned.txt
  ;;
poetry.lock)
  tool poetry poetry-plugin-export
  ../tool/bin/poetry export --output ../pinned.txt
  pip install --requirement ../pinned.txt
  ;;
pylock.toml | pyproject.toml)
  tool uv
  ../tool/bin/uv pip install --compile-bytecode --python "$python" --requirements "$1"
  ;;
*)
  pip install --requirement "./$1"
  ;;
esac
