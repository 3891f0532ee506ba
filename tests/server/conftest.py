"""A server of the scripted model, and the official clients pointed at it."""

import json
from functools import partial

import anthropic
import openai
import pytest
import scripted_model
from serving import Server


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("models") / "scripted")


@pytest.fixture(scope="session")
def start(moerun):
    return partial(Server, moerun, "--device", "cpu", "--threads", 1)


@pytest.fixture(scope="session")
def server(start, scripted):
    with start(scripted, "--context", 4096) as running:
        yield running


# Strict clients check every answer against the API's published types.
@pytest.fixture(scope="session")
def openai_of():
    return lambda server, key="none": openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


@pytest.fixture(scope="session")
def anthropic_of():
    return lambda server, key="none": anthropic.Anthropic(
        base_url=server.url,
        api_key=key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


@pytest.fixture(scope="session")
def given():
    """What the scripted template gets for a request whose last message ends in a question mark."""

    def ask(server, path, body):
        message = server.post(path, body).json["error"]["message"]
        assert "given {" in message
        return json.JSONDecoder().raw_decode(message.partition("given ")[2])[0]

    return ask
