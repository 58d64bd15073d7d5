"""A throwaway one-node Kubernetes cluster for the demo and the end-to-end tests.

It needs no Docker engine and no image registry. Its processes, mounts and network live in private
Linux namespaces, with no route out, and end with them. `python -m devcluster COMMAND` runs COMMAND
in there, with Arriero's images loaded and KUBECONFIG set.
"""
