#!/usr/bin/env bash
# The demo where the private cluster cannot run: `demo.sh kind` or `demo.sh current`.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "$1" >&2; exit 1; }
need() {
  for program; do
    command -v "$program" >/dev/null ||
      fail "This demo needs $program on PATH. docs/kubernetes.md lists the other ways to run it."
  done
}
demo() { "${PYTHON:-python3}" -m devcluster.demo --set-string "image.registry=$REGISTRY,image.tag=$TAG"; }

# A tag of its own, so that no node serves an image that it kept from an earlier run.
export TAG=${TAG:-demo-$(date +%s)}

case $1 in
kind)
  need kind docker kubectl helm
  export REGISTRY=localhost
  BUILDER=docker scripts/build_images.sh
  name=arriero-demo-$$
  KUBECONFIG=$(mktemp)
  export KUBECONFIG
  trap 'kind delete cluster --name "$name"; rm -f "$KUBECONFIG"' EXIT
  kind create cluster --name "$name" --wait 5m
  kind load docker-image --name "$name" "$REGISTRY"/arriero-{operator,runtime}:"$TAG"
  demo
  ;;
current)
  need kubectl helm
  [[ -n ${REGISTRY:-} ]] || fail "Name a registry that the cluster pulls from: make demo CLUSTER=current REGISTRY=..."
  PUSH=1 scripts/build_images.sh
  trap 'echo "To remove the demo: kubectl delete namespace arriero-demo; helm uninstall arriero -n arriero-system"' EXIT
  demo
  ;;
*) fail "CLUSTER must be private, kind or current." ;;
esac
