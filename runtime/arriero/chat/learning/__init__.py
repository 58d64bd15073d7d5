"""Learns a model's chat format by rendering probe messages with its template, and comparing.

No model file states the format, and a template's source can spell it in too many ways.
"""
