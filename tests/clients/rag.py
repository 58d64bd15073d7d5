"""A RAG chain of LangChain's own parts. tests/e2e runs it as a program against the gateway."""

import json
import sys

from langchain_cohere import CohereRerank
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from tests.clients.notes import NOTES, QUESTION

PROMPT = ChatPromptTemplate([("user", "{context}\n\n{question}")])


def retrieval(embedder, reranker):
    """Each argument has a client's base_url, model and key."""
    # Otherwise it sends the token ids of OpenAI's vocabulary.
    embeddings = OpenAIEmbeddings(**embedder, check_embedding_ctx_length=False)
    retriever = InMemoryVectorStore.from_texts(NOTES, embeddings).as_retriever(
        search_kwargs={"k": 3}
    )
    rerank = CohereRerank(**reranker, top_n=1)
    found = {"question": RunnablePassthrough(), "found": retriever}
    return found | RunnablePassthrough.assign(
        best=lambda state: rerank.compress_documents(state["found"], state["question"])[0]
    )


def main(url, embedder, reranker, llm):
    openai = {"base_url": f"{url}/v1", "api_key": "unused", "max_retries": 0}
    cohere = {"base_url": url, "cohere_api_key": "unused", "model": reranker}
    model = ChatOpenAI(**openai, model=llm, temperature=0, max_tokens=32)
    chain = (
        retrieval(openai | {"model": embedder}, cohere)
        .assign(context=lambda state: state["best"].page_content)
        .assign(answer=PROMPT | model | StrOutputParser())
    )
    state = chain.invoke(QUESTION)
    print(
        json.dumps(
            state
            | {
                "found": [each.page_content for each in state["found"]],
                "best": state["best"].metadata,
            }
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
