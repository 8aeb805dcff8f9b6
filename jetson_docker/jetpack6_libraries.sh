#!/bin/sh
# Installs what NVIDIA's PyTorch and PyCUDA need and JetPack 6 lacks. Run it as root.
set -eu

repository=cusparselt-local-tegra-repo-ubuntu2204-0.7.1
downloads=https://developer.download.nvidia.com/compute/cusparselt/0.7.1/local_installers
package=$(mktemp)
trap 'rm -f "$package"' EXIT
export DEBIAN_FRONTEND=noninteractive

apt-get update
apt-get install -y --no-install-recommends \
    ca-certificates curl g++ libopenblas-dev libopenmpi3 python3-dev python3-pip python3-venv
curl -fsSL -o "$package" "$downloads/${repository}_1.0-1_arm64.deb"
dpkg -i "$package"
cp "/var/$repository"/cusparselt-*-keyring.gpg /usr/share/keyrings/
apt-get update
apt-get install -y --no-install-recommends libcusparselt0 libcusparselt-dev
