"""The entry point, which is installed with or without the operator extra."""

from arriero_operator.extra import needing_the_extra


def gateway() -> None:
    with needing_the_extra():
        from arriero_gateway.main import main

        main()  # It imports the Kubernetes client late.
