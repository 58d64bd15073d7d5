"""Helpers on Kubernetes objects as plain JSON: names, pods, quantities and patches."""
