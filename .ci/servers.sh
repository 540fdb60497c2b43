# shellcheck shell=bash
# The servers that the tests start and pip cannot install: MinIO for S3, and Azurite for Azure.

# Installs those that are not on PATH into the given folder.
install_servers() {
  add_servers_to_path "$1"
  command -v minio >/dev/null || from_conda_forge "$1/minio" minio-server
  if ! command -v azurite-blob >/dev/null; then
    command -v npm >/dev/null || from_conda_forge "$1/node" nodejs=20
    npm install --prefix "$1/azurite" --loglevel error --no-audit --no-fund azurite@3.35.0 >/dev/null
  fi
}

add_servers_to_path() {
  export PATH=$PATH:$1/minio/bin:$1/node/bin:$1/azurite/node_modules/.bin
}

from_conda_forge() {
  command -v micromamba >/dev/null || { echo "Installing $2 needs micromamba on PATH." >&2; return 1; }
  micromamba create -q -y -p "$1" -c conda-forge "${@:2}" >/dev/null
}
