"""Entry points. They are installed with or without the operator extra, so they import it late."""

from arriero_operator.cli.extra import requires_operator_extra


def operator() -> None:
    with requires_operator_extra():
        from arriero_operator.cli.main import main
    main()


def kubectl_plugin() -> None:
    with requires_operator_extra():
        from arriero_operator.cli.kubectl_plugin import main
    main()
