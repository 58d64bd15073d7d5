"""Speculative decoding with n-gram drafts: what to propose, and how many to verify in a step."""
