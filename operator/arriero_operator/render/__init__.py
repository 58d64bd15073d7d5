"""Spec and placement -> Kubernetes objects. The same inputs give the same objects."""
