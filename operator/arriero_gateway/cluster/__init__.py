"""Models from a Kubernetes cluster. Only this folder talks to the API server."""
