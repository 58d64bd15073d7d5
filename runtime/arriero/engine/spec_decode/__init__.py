"""Speculative decoding with n-gram lookup or a draft model: what to propose, and how much."""
