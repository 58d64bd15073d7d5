"""The remedy for a backend that is not installed."""


def how_to_install(extra: str) -> str:
    # By path, as the name "arriero" on a package index is not ours.
    advice = f"run `pip install '.[{extra}]'` in a clone of Arriero"
    if extra in ("llamacpp", "jax", "torch"):
        advice += ", or `make setup` for its .venv"  # Which has no pip.
    return advice
