"""What a model name means, once models have adapters and tasks."""

import pytest

from arriero_gateway.cluster.catalog import ClusterCatalog
from arriero_gateway.errors import GatewayError
from tests.gateway.cluster_gateway import declare


@pytest.fixture
def catalog():
    catalog = ClusterCatalog(None, None, "home")
    declare(catalog, "home/llm", ["sql", "org/poet", "sql:v2", "other", "rival/llm", "other:x"])
    declare(catalog, "home/other", ["x"])
    declare(catalog, "rival/llm", ["sql", "theirs", "home/llm", "home/new"])
    return catalog


def outcome(catalog, *arguments):
    try:
        return catalog.resolve(*arguments).id
    except GatewayError as error:
        return f"{error.status} {error}"


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("home/llm", ["llm", "home/llm"]),
        ("home/llm:sql", ["sql", "home/sql", "llm:sql", "home/llm:sql"]),
        ("home/llm:org/poet", ["home/org/poet", "llm:org/poet", "home/llm:org/poet"]),
        ("home/llm:sql:v2", ["sql:v2", "llm:sql:v2"]),
        ("rival/llm:sql", ["rival/sql", "rival/llm:sql"]),
        # No adapter takes an id, in its own namespace or in another.
        ("home/other", ["other"]),
        ("home/other:x", ["other:x"]),
        ("rival/llm", ["rival/llm"]),
        ("home/llm:other", ["llm:other"]),
        ("404", ["theirs", "home/new", "org/poet", "llm:", "llm:-", "llm:x", ":", "llm:theirs"]),
    ],
)
def test_a_name_means_one_thing_in_one_namespace(catalog, expected, names):
    assert {outcome(catalog, name).split()[0] for name in names} == {expected}


def test_a_clash_is_refused_with_the_ids_and_logged_once(catalog, caplog):
    for _ in range(2):
        declare(catalog, "home/twin", ["sql"])
    ids = "home/llm:sql, home/twin:sql"
    assert outcome(catalog, "sql") == f"400 Several adapters are named sql; give one's id: {ids}."
    declare(catalog, "home/x")
    assert caplog.messages == [
        f"home/sql is ambiguous, so name {ids} in full.",
        "home/x means home/x, so name home/other:x in full.",
    ]
    declare(catalog, "home/llm")
    assert outcome(catalog, "sql") == "home/twin:sql"


def test_with_no_name_a_task_picks_the_default_namespaces_only_model(catalog):
    declare(catalog, "rival/embedder", task="embed")
    declare(catalog, "home/reranker", task="rerank")
    assert "home has no model for the task embed" in outcome(catalog, None, "embed")
    declare(catalog, "home/small", task="embed")
    assert outcome(catalog, None, "embed") == "home/small"
    declare(catalog, "home/large", task="embed")
    assert "(home/large, home/small)" in outcome(catalog, None, "embed")
    assert outcome(catalog, "rival/embedder", "embed") == "rival/embedder"
    assert outcome(catalog, "absent", "rerank").startswith("404")
