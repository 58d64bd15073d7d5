"""Splits a reply into thoughts, content and calls as it streams."""
