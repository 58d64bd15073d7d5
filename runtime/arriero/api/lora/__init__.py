"""Loads LoRA adapters into the engine, and keeps them as their list says."""
