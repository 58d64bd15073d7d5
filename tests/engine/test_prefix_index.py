"""The prefix index and shared prompts, compared with plain lists."""

from hypothesis import given, settings
from hypothesis import strategies as st

from arriero.engine.prefix_index import PrefixIndex, PrefixKey
from arriero.engine.prompt import SharedPromptTokens

# The bytes of these tokens overlap, so a match in mid-token would show.
_tokens = st.lists(st.sampled_from([0, 1, 256, 1 << 24]), max_size=9)
_keys = st.tuples(st.sampled_from(["", "salt"]), _tokens)
_changes = st.tuples(
    st.sampled_from(["put", "put", "truncate", "remove"]),
    st.integers(0, 5),
    _keys,
    st.integers(0, 9),
)


def common(first, second):
    alike = (n for n in range(len(first[1]) + 1) if first[1][:n] == second[1][:n])
    return max(alike) if first[0] == second[0] else 0


def key_of(salted):
    return PrefixKey(salted[0]).plus(salted[1])


@settings(max_examples=100)
@given(st.lists(_changes, min_size=8, max_size=30))
def test_the_index_answers_as_a_scan_would(changes):
    index, held = PrefixIndex(), {}
    for change, holder, salted, length in changes:
        found, matched = index.match(key_of(salted), length)
        lengths = {name: min(length, common(salted, own)) for name, own in held.items()}
        assert matched == max(lengths.values(), default=0) == lengths.get(found, 0)
        if any(matched == lengths[name] == len(own[1]) for name, own in held.items()):
            assert len(held[found][1]) == matched
        prefixes = {name for name, own in held.items() if common(salted, own) == len(own[1])}
        assert set(index.prefixes_of(key_of(salted))) == prefixes

        if change == "put":
            held[holder] = salted[0], salted[1][:length]
            index.put(holder, key_of(salted), len(held[holder][1]))
        elif change == "remove":
            held.pop(holder, None)
            index.remove(holder)
        elif holder in held:
            held[holder] = held[holder][0], held[holder][1][:length]
            index.truncate(holder, length)
        held = {name: own for name, own in held.items() if own[1]}
        for name, own in held.items():
            others = (common(own, other) for each, other in held.items() if each != name)
            assert (index.key(name), index.overlap(name)) == (key_of(own), max(others, default=0))

    for holder in held:
        index.remove(holder)
    assert vars(index) == vars(PrefixIndex())  # Clients choose salts, so no root may leak.


@given(_keys, _keys, st.integers(1, 10))
def test_keys_share_what_their_tokens_share(first, second, length):
    second = second[0], first[1][:3] + second[1]
    assert key_of(first).shares(key_of(second), length) == (common(first, second) >= length)


@given(_tokens, _tokens, st.data())
def test_a_shared_prompt_and_its_output_read_as_a_list(prompt, output, data):
    tokens, whole = SharedPromptTokens(prompt), prompt + output
    for token in output:
        tokens.append(token)
    part = data.draw(st.slices(len(whole)))
    assert (list(tokens), tokens[part]) == (whole, whole[part])
    assert [tokens[n] for n in range(-len(whole), len(whole))] == whole * 2
