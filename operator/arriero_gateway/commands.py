"""The entry point, which is installed with or without the operator extra."""

from arriero_operator.cli.extra import requires_operator_extra


def gateway() -> None:
    with requires_operator_extra():
        from arriero_gateway.main import main

        main()  # It imports the Kubernetes client late.
