"""tests/e2e/test_validation.py holds these cases to kubectl's own strategic merge."""

import copy

import pytest

from arriero_operator.objects.patch import merge
from tests.operator.specs import BASE_POD, PATCHES


def test_lists_are_merged_by_their_keys_and_neither_side_changes():
    base, patch = copy.deepcopy(BASE_POD), copy.deepcopy(PATCHES["add and change"])
    runtime, proxy = merge(base, patch)["containers"]
    assert [(item["name"], item["value"]) for item in runtime["env"]] == [("A", "2"), ("B", "3")]
    assert (runtime["image"], proxy["name"]) == ("ours", "proxy")
    assert (base, patch) == (BASE_POD, PATCHES["add and change"])


def test_a_new_source_replaces_the_old_one():
    volume = {"name": "cache", "nfs": {"server": "files", "path": "/"}}
    assert merge(BASE_POD, {"volumes": [volume]})["volumes"] == [volume]


def test_an_item_without_its_key_is_refused():
    with pytest.raises(ValueError, match="each item of containers its name"):
        merge(BASE_POD, {"containers": [{"image": "theirs"}]})
