#!/bin/bash
# Runs a command in the image for this Jetson, building the image first if there is none.
# Usage: run.sh [--build] [COMMAND...]    for example: run.sh spacecache doctor
# --build makes the image again, as after an update. DOCKER_OPTIONS adds words to `docker run`.
set -euo pipefail

checkout=$(dirname "$(dirname "$(readlink -f "$0")")")
release=/etc/nv_tegra_release
socket=/run/jtop.sock
cache=${XDG_CACHE_HOME:-$HOME/.cache}/spacecache-docker
# Docker 28's own network needs the kernel's iptable_raw module, which JetPack 6 lacks.
network=(--network host)

fail() {
    echo "run.sh: $1" >&2
    exit 1
}

[ -r "$release" ] || fail "$release is missing, so this is not a Jetson: install with pip instead"
l4t=$(sed -nE '1s/^# R([0-9]+) \(release\), REVISION: ([0-9.]+).*/\1.\2/p' "$release")
case $l4t in
    36.[4-9].*) jetpack=6 ;;
    39.*) jetpack=7 ;;
    *) fail "there is no image for L4T ${l4t:-of an unknown release}: they need JetPack 6.1, 6.2 or 7.2" ;;
esac
docker info >/dev/null || fail "Docker does not answer: install it, and join the docker group"

jtop=
if [ -S "$socket" ]; then
    jtop=$(jtop --version 2>/dev/null | grep -oE '[0-9]+(\.[0-9]+)+') || true
fi
image=spacecache:jetpack$jetpack${jtop:+-jtop$jtop}

build=false
if [ "${1:-}" = --build ]; then
    build=true
    shift
fi
if $build || ! docker image inspect "$image" >/dev/null 2>&1; then
    # Only the sources are sent: a checkout may also hold recordings and environments.
    tar -C "$checkout" -c --exclude __pycache__ --exclude '*.egg-info' \
        LICENSE README.md setup.cfg pyproject.toml src calib engines runtime scripts jetson_docker |
        docker build "${network[@]}" --tag "$image" --build-arg "JTOP_VERSION=$jtop" \
            --file "jetson_docker/Dockerfile.jetpack$jetpack" - >&2
fi

# Engines, kernels and weights live under HOME. The current folder keeps its path, which engines' recipes remember.
mkdir -p "$cache"
options=(
    --rm --interactive --runtime nvidia --user "$(id -u):$(id -g)" --env "USER=${USER:-spacecache}"
    --volume "$cache:/cache" --env HOME=/cache --volume "$PWD:$PWD" --workdir "$PWD"
)
if [ -t 0 ] && [ -t 1 ]; then
    options+=(--tty)
fi
for group in video render jtop; do
    if entry=$(getent group "$group"); then
        options+=(--group-add "$(cut -d: -f3 <<<"$entry")")
    fi
done
# A folder, because nvpmodel may replace the status file in it.
for path in "$release" /etc/nvpmodel.conf /var/lib/nvpmodel; do
    if [ -e "$path" ]; then
        options+=(--volume "$path:$path:ro")
    fi
done
if [ -n "$jtop" ]; then
    options+=(--volume "$socket:$socket")
fi
read -ra extra <<<"${DOCKER_OPTIONS:-}"
exec docker run "${network[@]}" "${options[@]}" "${extra[@]}" "$image" "$@"
