import functools

import pytest

from arriero.chat.format import ChatFormat
from arriero.engine.grammar import GrammarCompiler
from arriero.model.tokenizer.chat_template import ChatTemplate
from scripts.check_templates import TOKENIZER
from tests.support.tool_calls import TEMPLATES


@pytest.fixture(scope="session")
def tokenizer():
    """One token for each byte, and an end token, so that these tests need no model."""
    return TOKENIZER


@pytest.fixture(scope="session")
def chat_format(tokenizer):
    """The format that is learned from one of our templates, or from a template's source."""

    @functools.cache
    def learn(template):
        source = TEMPLATES.get(template, template)
        return ChatFormat(ChatTemplate({"default": source}, tokenizer), tokenizer)

    return learn


@pytest.fixture(scope="session")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)
