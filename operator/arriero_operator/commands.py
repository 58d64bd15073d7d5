"""Entry points. They are installed with or without the operator extra, so they import it late."""

from arriero_operator.extra import needing_the_extra


def operator() -> None:
    with needing_the_extra():
        from arriero_operator.main import main
    main()


def kubectl_plugin() -> None:
    with needing_the_extra():
        from arriero_operator.plan import main
    main()
