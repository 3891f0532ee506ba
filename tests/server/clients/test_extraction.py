"""The usual libraries extract a record, with the real Granite."""

import os

import instructor
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from serving import user

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "Give the name, age and city of this person as JSON, with those three keys. "
    "Maria Silva is 34 years old and lives in Lisbon."
)


class Person(BaseModel):
    """A person that the text tells of."""

    name: str
    age: int
    city: str


MARIA = Person(name="Maria Silva", age=34, city="Lisbon")


@pytest.fixture(scope="module")
def granite(start):
    model = [path] if (path := os.getenv("MOERUN_GRANITE_GGUF")) else [GRANITE, "--quantize", "q8"]
    with start(*model, "--context", 2048, "--temperature", 0, "-n", 200) as server:
        yield server


def test_openai(granite, openai_of):
    client = openai_of(granite)
    chat = client.chat.completions.parse(model="any", messages=user(TEXT), response_format=Person)
    assert chat.choices[0].message.parsed == MARIA
    assert (
        client.responses.parse(model="any", input=TEXT, text_format=Person).output_parsed == MARIA
    )


def test_anthropic(granite, anthropic_of):
    message = anthropic_of(granite).messages.parse(
        model="any", max_tokens=200, messages=user(TEXT), output_format=Person
    )
    assert message.parsed_output == MARIA


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchain(granite, method):
    model = ChatOpenAI(model="any", base_url=f"{granite.url}/v1", api_key="none", max_retries=0)
    assert model.with_structured_output(Person, method=method).invoke(TEXT) == MARIA


def test_instructor(granite, openai_of):
    client = instructor.from_openai(openai_of(granite))
    person = client.chat.completions.create(model="any", messages=user(TEXT), response_model=Person)
    assert person.model_dump() == MARIA.model_dump()


@pytest.mark.parametrize("output", [Person, NativeOutput(Person)], ids=["tool", "native"])
def test_pydantic_ai(granite, output):
    provider = OpenAIProvider(base_url=f"{granite.url}/v1", api_key="none")
    agent = Agent(OpenAIChatModel("any", provider=provider), output_type=output, retries=0)
    assert agent.run_sync(TEXT).output == MARIA
