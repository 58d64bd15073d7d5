import base64
import math
from array import array

import openai
import pytest
from huggingface_hub import InferenceClient

from tests.support.pooling_server import CLS, SEP, PoolingServer, summary, words

PATH = "/v1/embeddings"
LONG = words(*range(10, 30))
PROMPTS = {"query": "7 ", "document": "", "passage": "8 ", "topic": "9 "}


@pytest.fixture(scope="module")
def embedder():
    with PoolingServer(config={"normalize": True}) as server:
        yield server


@pytest.fixture(scope="module")
def prompted():
    with PoolingServer(config={"prompts": PROMPTS, "default_prompt": "topic"}) as server:
        yield server


def unit(values):
    return pytest.approx([value / math.hypot(*values) for value in values], rel=1e-6)


def test_texts_come_back_in_order_with_usage(embedder):
    reply = embedder.openai.embeddings.create(model="any", input=["5", "6 7 8", ""], user="me")
    tokens = [[CLS, 5, SEP], [CLS, 6, 7, 8, SEP], [CLS, SEP]]
    assert [each.embedding for each in reply.data] == [unit(summary(each)) for each in tokens]
    assert [each.index for each in reply.data] == [0, 1, 2]
    assert (reply.model, reply.usage.prompt_tokens) == ("scripted", 10)


def test_the_most_inputs_keep_their_order_across_tokenizer_calls(prompted):
    texts = [words(3 + n % 97, 3 + n // 97) for n in range(2048)]
    vectors = [each["embedding"] for each in prompted.post(PATH, input=texts)["data"]]
    assert vectors == [summary([CLS, 9, *map(int, text.split()), SEP]) for text in texts]
    assert "at most 2048" in prompted.post(PATH, 400, input=[*texts, "5"])["error"]["message"]


def test_base64_and_floats_hold_the_same_values(embedder):
    [floats] = embedder.post(PATH, input="5 6")["data"]
    [packed] = embedder.post(PATH, input="5 6", encoding_format="base64")["data"]
    assert array("f", base64.b64decode(packed["embedding"])).tolist() == floats["embedding"]


def test_dimensions_are_cut_before_normalizing(embedder, prompted):
    start = summary([CLS, 5, SEP])[:2]
    assert embedder.post(PATH, input="5", dimensions=2)["data"][0]["embedding"] == unit(start)
    assert embedder.post("/embed", inputs="5", dimensions=2) == [unit(start)]
    assert embedder.post("/embed", inputs="5", dimensions=2, normalize=False) == [start]
    # This model's files do not normalize, but TEI's route does unless told.
    start = summary([CLS, 9, 5, SEP])[:2]
    assert prompted.post(PATH, input="5", dimensions=2)["data"][0]["embedding"] == start
    assert prompted.post("/embed", inputs="5", dimensions=2) == [unit(start)]


@pytest.mark.parametrize(
    ("body", "seen"),
    [
        ({"input": [CLS, 5, SEP]}, [CLS, 5, SEP]),
        ({"input": [[CLS, 5, SEP]], "add_special_tokens": True}, [CLS, 5, SEP]),
        ({"input": [5, 6], "add_special_tokens": True}, [CLS, 5, 6, SEP]),
        ({"input": [5, 6], "add_special_tokens": False}, [5, 6]),
        ({"input": [CLS, 5, 6, 7, SEP], "truncate_prompt_tokens": 4}, [CLS, 5, 6, SEP]),
        ({"input": LONG, "truncate_prompt_tokens": -1}, [CLS, *range(10, 24), SEP]),
        ({"input": LONG, "truncate_prompt_tokens": 3}, [CLS, 10, SEP]),
        ({"input": LONG, "truncate_prompt_tokens": 3, "truncation_side": "left"}, [CLS, 29, SEP]),
        ({"input": "5" + " 66" * 200_000, "truncate_prompt_tokens": 4}, [CLS, 5, 66, SEP]),
        ({"input": " " * 40_000 + "5"}, [CLS, 5, SEP]),
        ({"input": "5", "input_type": "search_query"}, [CLS, 5, SEP]),
        ({"inputs": [[5, 6]]}, [5, 6]),
        ({"inputs": LONG, "truncate": True}, [CLS, *range(10, 24), SEP]),
        (
            {"inputs": "66 " * 200_000 + "5", "truncate": True, "truncation_direction": "Left"},
            [CLS, *[66] * 13, 5, SEP],
        ),
    ],
    ids=range(14),
)
def test_what_the_model_is_given(embedder, body, seen):
    embedder.post(PATH if "input" in body else "/embed", **body)
    assert embedder.backend.seen == [seen]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, [9]),
        ({"prompt_name": "query"}, [7]),
        ({"prompt_name": "document"}, []),
        ({"input_type": "search_query"}, [7]),
        ({"input_type": "document"}, [8]),
        ({"input_type": "topic"}, [9]),
    ],
)
def test_prompts(prompted, fields, prompt):
    prompted.post(PATH, input="5", **fields)
    assert prompted.backend.seen == [[CLS, *prompt, 5, SEP]]


def test_ids_take_no_prompt(prompted):
    prompted.post(PATH, input=[CLS, 5, SEP])
    assert prompted.backend.seen == [[CLS, 5, SEP]]
    error = prompted.post(PATH, 400, input=[CLS, 5, SEP], prompt_name="query")["error"]
    assert "cannot be put before token ids" in error["message"]


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"input": ["5", LONG]}, "input.1", "Input 1 is too long: 22 tokens > 16 maximum"),
        ({"input": [[5] * 17]}, "input.0", "17 tokens > 16 maximum"),
        ({"input": "5 " * 500_000}, "input.0", "at least 16386 tokens > 16"),
        ({"input": " " * 300_000}, "input.0", "over 262144 characters"),
        ({"input": []}, "input", "empty"),
        ({"input": [[]]}, "input.0", "no tokens"),
        ({"input": ["5", 6]}, "input", "a list of texts"),
        ({"input": [True]}, "input", "a list of texts"),
        ({"input": [[CLS, SEP], [CLS, -1, SEP]]}, "input.1", "0 to 99"),
        ({"input": [[9906, 1917]]}, "input.0", "check_embedding_ctx_length=False"),
        ({"input": [[40, 13]]}, "input.0", "check_embedding_ctx_length=False"),
        ({"add_special_tokens": False}, "add_special_tokens", "only with token ids"),
        ({"dimensions": 5}, "dimensions", "the model has 4"),
        ({"dimensions": 0}, "dimensions", "greater than"),
        ({"encoding_format": "int8"}, "encoding_format", "base64"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "from 3 to 16"),
        ({"truncate_prompt_tokens": 17}, "truncate_prompt_tokens", "from 3 to 16"),
        ({"prompt_name": "query"}, "prompt_name", "it has none"),
        ({"input_type": "clustering"}, "input_type", "names no prompt"),
        ({"input_type": "query", "prompt_name": "query"}, "input_type", "only one"),
        ({"embed_dtype": "float16"}, "embed_dtype", "not supported"),
    ],
    ids=range(21),
)
def test_refusals(embedder, body, param, message):
    error = embedder.post(PATH, 400, **{"input": "5"} | body)["error"]
    assert (error["param"], embedder.backend.seen) == (param, [])
    assert message in error["message"]


def test_the_sdk_sees_the_usual_code_for_a_long_input(embedder):
    with pytest.raises(openai.BadRequestError, match="truncate_prompt_tokens") as caught:
        embedder.openai.embeddings.create(model="any", input=LONG)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "status", "kind", "message"),
    [
        ({"inputs": ["5", LONG]}, 413, "validation", "22 tokens > 16 maximum"),
        ({"inputs": []}, 400, "empty", "inputs is empty"),
        ({"inputs": "5", "truncation_direction": "up"}, 422, "validation", "truncation_direction"),
    ],
)
def test_teis_errors(embedder, body, status, kind, message):
    error = embedder.post("/embed", status, **body)
    assert error["error_type"] == kind
    assert message in error["error"]


def test_half_a_surrogate_pair_is_refused(embedder):
    reply = embedder.http.post(PATH, content=rb'{"input": "\ud83d"}')
    assert (reply.status_code, "not valid JSON" in reply.text) == (400, True)


def test_without_special_tokens_any_ids_do_and_an_empty_text_does_not():
    with PoolingServer(script=lambda _: [0] * 4, with_specials=False) as server:
        assert server.post(PATH, input=[5], normalize=True)["data"][0]["embedding"] == [0] * 4
        assert "Input 1 has no" in server.post(PATH, 400, input=["5", " "])["error"]["message"]


def test_huggingface_hubs_client(prompted):
    client = InferenceClient(prompted.url)
    vectors = client.feature_extraction("5", prompt_name="query", normalize=False, truncate=True)
    assert vectors.tolist() == [summary([CLS, 7, 5, SEP])]


def test_info_and_models(prompted):
    info = prompted.http.get("/info").json()
    assert (info["model_type"], info["prompts"]) == ({"embedding": {"pooling": "mean"}}, PROMPTS)
    assert (info["max_input_length"], info["dimensions"]) == (16, 4)
    [card] = prompted.openai.models.list()
    assert (card.id, card.max_model_len, card.task) == ("scripted", 16, "embed")
    assert prompted.openai.models.retrieve("scripted") == card


def test_tokenize_gives_the_ids_that_embed_alike(prompted):
    reply = prompted.post("/tokenize", prompt="5 6", return_token_strs=True)
    assert reply["token_strs"] == ["[CLS]", "9", "5", "6", "[SEP]"]
    assert prompted.post(PATH, input=reply["tokens"]) == prompted.post(PATH, input="5 6")
    assert prompted.post("/detokenize", tokens=reply["tokens"])["prompt"] == "[CLS] 9 5 6 [SEP]"


def test_the_other_forms_of_tokenize(embedder):
    assert embedder.post("/tokenize", content="5 6") == {"tokens": [5, 6]}
    assert embedder.post("/tokenize", content="5", add_special=True) == {"tokens": [CLS, 5, SEP]}
    [[first, _, word, _]] = embedder.post("/tokenize", inputs="é 12")
    assert first == {"id": CLS, "text": "[CLS]", "special": True, "start": None, "stop": None}
    assert word == {"id": 12, "text": "12", "special": False, "start": 3, "stop": 5}
    assert "one of inputs" in embedder.post("/tokenize", 422)["error"]
    assert "65536 tokens" in embedder.post("/tokenize", 422, prompt="5 " * 70_000)["error"]
    assert "vocabulary" in embedder.post("/detokenize", 422, tokens=[100])["error"]
