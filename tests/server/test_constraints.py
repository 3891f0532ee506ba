"""Replies that are held to a schema, an expression, a grammar or a call, and biased ones."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from random import Random

import pydantic
import pytest
import random_model
from jsonschema import Draft202012Validator
from random_model import MARKUPS, sampling
from random_schemas import damaged, random_parameters, random_schema
from scripted_model import END, HELLO, THOUGHT, token_ids
from serving import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, read_until, saying, user
from test_request_fields import assert_refused, said

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
OSLO = {"city": "Oslo"}
NO_THINKING = {"enable_thinking": False}
THINKERS = ["qwen3", "gpt-oss", "glm", "gemma4"]


class City(pydantic.BaseModel):
    city: pydantic.constr(pattern="^Oslo$")


@pytest.fixture(scope="module")
def random_server(start, tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def of(markup):
            arguments = random_model.write(tmp_path_factory.mktemp("random"), markup)
            return stack.enter_context(start(*arguments, "--parallel", 4))

        yield of


def held_to(schema, strict=True):
    named = {"name": "answer", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def choice_of(server, **fields):
    answer = server.post(CHAT, {"messages": user("h"), "max_tokens": 8000} | fields)
    assert answer.status == 200, (answer.text, fields)
    return answer.json["choices"][0]


def check(text, schema):
    checker = Draft202012Validator.FORMAT_CHECKER
    Draft202012Validator(schema, format_checker=checker).validate(json.loads(text))


def test_a_random_model_keeps_to_200_random_schemas(random_server):
    server = random_server("granite3")
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice_of(server, **sampling("granite3", 0))["message"]["content"])

    def try_one(seed):
        schema = random_schema(seed)
        choice = choice_of(server, **held_to(schema), **sampling("granite3", seed))
        assert choice["finish_reason"] == "stop", (schema, choice)
        check(choice["message"]["content"], schema)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(try_one, range(200)))


@pytest.mark.parametrize("markup", MARKUPS)
def test_forced_calls_parse_and_have_valid_arguments(random_server, markup):
    for seed in range(20):
        schemas = {"first": random_parameters(seed), "second": random_parameters(100 + seed)}
        tools = [tool(name, schema, strict=True) for name, schema in schemas.items()]
        named = {"type": "function", "function": {"name": "second"}}
        choice = choice_of(
            random_server(markup),
            tools=tools,
            tool_choice=named if seed % 2 else "required",
            thinking_token_budget=5,
            **sampling(markup, seed),
        )
        assert choice["finish_reason"] == "tool_calls", (tools, choice)
        assert not choice["message"]["content"], choice
        calls = [call["function"] for call in choice["message"]["tool_calls"]]
        assert seed % 2 == 0 or [call["name"] for call in calls] == ["second"]
        for call in calls:
            check(call["arguments"], schemas[call["name"]])


@pytest.mark.parametrize("markup", MARKUPS)
def test_with_a_schema_and_tools_a_reply_is_an_answer_or_calls(random_server, markup):
    ids = random_model.token_ids(markup)
    fields = {"tools": [tool("weather", CITY)], "thinking_token_budget": 5} | held_to(CITY)
    endings = set()
    for seed in range(24):
        bias = {str(ids[b"{"]): -100} if seed % 2 else {}
        choice = choice_of(
            random_server(markup), **fields, temperature=9, seed=seed, logit_bias=bias
        )
        endings.add(choice["finish_reason"])
        texts = [call["function"]["arguments"] for call in choice["message"].get("tool_calls", [])]
        assert all(json.loads(text) == OSLO for text in texts or [choice["message"]["content"]])
    assert endings == {"stop", "tool_calls"}


@pytest.mark.parametrize("markup", MARKUPS)
def test_a_strict_tool_may_be_called_or_not(random_server, markup):
    fields = {"tools": [tool("weather", CITY, strict=True)], "thinking_token_budget": 0}
    starts = [tag for tag in MARKUPS[markup] if "call" in tag and "/" not in tag][:1]
    ids = random_model.token_ids(markup)
    liked = ["["] if markup == "llama4" else [] if markup == "gpt-oss" else starts
    bias = {str(ids[piece.encode()]): 45 for piece in [*liked, END]}
    endings = set()
    for seed in range(12):
        choice = choice_of(
            random_server(markup), **fields, temperature=9, seed=seed, logit_bias=bias
        )
        endings.add(choice["finish_reason"])
        for call in choice["message"].get("tool_calls", []):
            assert json.loads(call["function"]["arguments"]) == OSLO
    assert endings == {"stop", "tool_calls"}


@pytest.mark.parametrize("markup", THINKERS)
@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_reasoning_is_closed_at_its_budget(random_server, markup, budget):
    ids = random_model.token_ids(markup)
    fields = {
        "chat_template_kwargs": {"thinks": True},
        "thinking": {"type": "enabled", "budget_tokens": budget},
        "logit_bias": {str(ids[b"the"]): 100},
        "max_tokens": 60,
        "temperature": 0,
    }
    free = choice_of(random_server(markup), **fields)["message"]
    held = choice_of(random_server(markup), **fields, **held_to(CITY))["message"]
    assert free.get("reasoning_content", "") == held.get("reasoning_content", "") == "the" * budget
    assert json.loads(held["content"]) == OSLO


def test_the_reasoning_is_free_and_the_answer_is_not(server):
    message = choice_of(server, messages=user("r"), guided_regex=r"It is five\.")["message"]
    assert (message["reasoning_content"], message["content"]) == (THOUGHT, "It is five.")


@pytest.mark.parametrize("path", APIS)
def test_every_way_to_ask_works_on_every_route(server, path):
    for fields in [
        held_to(CITY),
        {"text": {"format": {"type": "json_schema", "name": "answer", "schema": CITY}}},
        {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
        {"output_format": {"type": "json_schema", "schema": CITY}},
        {"response_format": {"type": "json_object", "schema": CITY}},
        {"structured_outputs": {"json": CITY}},
        {"structured_outputs": {"json": json.dumps(CITY)}},
        {"structured_outputs": {"regex": r'\{"city": "Os(lo){1}"\}'}},
        {"structured_outputs": {"choice": [json.dumps(OSLO)]}},
        {"structured_outputs": {"grammar": 'root ::= "{\\"city\\":" v "}"\nv ::= "\\"Oslo\\""'}},
        {"guided_json": CITY},
        {"json_schema": CITY},
    ]:
        assert json.loads(said(server, path, saying("h", **fields) | NO_THINKING)) == OSLO, fields
    closing = {"logit_bias": {str(ord("}")): 50}, "response_format": {"type": "json_object"}}
    assert said(server, path, saying("h", **closing) | NO_THINKING) == "{}"
    unused = {"grammar": "", "json_schema": {}, "structured_outputs": {"json": None}}
    unused |= {"response_format": {"type": "text"}, "output_format": {}, "logit_bias": []}
    assert said(server, path, saying("h", **unused)) == HELLO


def test_the_official_clients_parse_answers_streamed_or_not(server, openai_of, anthropic_of):
    openai, anthropic = openai_of(server), anthropic_of(server)
    chat = {"model": "any", "messages": user("h"), "extra_body": NO_THINKING}
    whole = openai.chat.completions.parse(**chat, response_format=City)
    with openai.chat.completions.stream(**chat, response_format=City) as stream:
        streamed = stream.get_final_completion()
    assert whole.choices[0].message.parsed == streamed.choices[0].message.parsed == City(**OSLO)
    response = openai.responses.parse(
        model="any", input="h", text_format=City, extra_body=NO_THINKING
    )
    assert response.output_parsed == City(**OSLO)
    config = {"format": {"type": "json_schema", "schema": CITY}}
    with anthropic.messages.stream(**chat, max_tokens=200, output_config=config) as stream:
        assert json.loads(stream.get_final_text()) == OSLO


def test_each_api_can_force_a_call(server, openai_of, anthropic_of):
    tools = [{"type": "function", "name": name, "parameters": CITY} for name in ("a", "b")]
    only_b = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "b"}],
    }
    for choice in ({"type": "function", "name": "b"}, only_b):
        answer = openai_of(server).responses.create(
            model="any",
            input="h",
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=False,
            extra_body=NO_THINKING,
        )
        assert [(call.name, json.loads(call.arguments)) for call in answer.output] == [("b", OSLO)]
    for choice in (
        {"type": "tool", "name": "b"},
        {"type": "any", "disable_parallel_tool_use": True},
    ):
        answer = anthropic_of(server).messages.create(
            model="any",
            max_tokens=300,
            messages=user("h"),
            tools=[{"name": "b", "input_schema": CITY}],
            tool_choice=choice,
            extra_body=NO_THINKING,
        )
        assert [(call.name, call.input) for call in answer.content] == [("b", OSLO)]


def test_blanks_are_bounded_and_a_cut_answer_says_length(server):
    blanks = {"logit_bias": {str(ord(blank)): 100 for blank in " \t\n"}} | NO_THINKING
    assert choice_of(server, **held_to(CITY), **blanks, max_tokens=200)["finish_reason"] == "stop"
    assert choice_of(server, **held_to(CITY), max_tokens=3)["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("gbnf", "answer"),
    [
        ('root ::= "a" ws "b"\nws ::= | "c"', "ab"),
        ('root ::= "a" ( # or ) "\n | "c") ("c" | | "c") () ("c" |) b\nb ::= "c" |', "a"),
        ('root ::= true false\ntrue ::= "true"\nfalse ::= "#|)."', "true#|)."),
        (r'root ::= "\x41B\[\]\\x" [\]]', "AB[]\\x]"),
        ('root ::= x.{2}"."\nx ::= "a"', "azz."),
    ],
)
def test_a_grammar_is_read_as_gbnf(random_server, gbnf, answer):
    bias = {str(ord("c")): -100, str(ord("z")): 100}
    choice = choice_of(random_server("granite3"), grammar=gbnf, logit_bias=bias, temperature=0)
    assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


def test_an_ambiguous_count_compiles_within_the_limit(random_server):
    gbnf = 'root ::= y{1,130} y\ny ::= "a" "the" "the"+ [a-z]{2,3} | [a-z]'
    choice = choice_of(random_server("granite3"), grammar=gbnf, max_tokens=2)
    assert re.fullmatch("[a-z]+", choice["message"]["content"])


@pytest.mark.parametrize("markup", ["granite3", "qwen3.5", "gemma4"])
def test_a_format_holds_beside_a_length(random_server, markup):
    texts = {
        "day": {"format": "date", "maxLength": 10},
        "any": {"format": "uri", "minLength": 1},
        "url": {"format": "uri", "minLength": 1, "maxLength": 32},
    }
    tools = [tool("f", {"properties": texts, "required": list(texts)}, strict=True)]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    for seed in range(5):
        fields |= sampling(markup, seed) | {"thinking_token_budget": 0}
        call = choice_of(random_server(markup), **fields)["message"]["tool_calls"][0]["function"]
        check(call["arguments"], tools[0]["function"]["parameters"])
        values = json.loads(call["arguments"])
        assert all(re.fullmatch(r"[a-z][-+.a-z0-9]*:[!-~]+", values[key]) for key in ("any", "url"))


def test_a_reference_under_an_id_points_into_that_subschema(random_server):
    inner = {"$id": "urn:inner", "$defs": {"value": {"const": "inner"}}, "$ref": "#/$defs/value"}
    schema = {
        "$defs": {"value": {"const": "outer"}},
        "properties": {"a": inner, "b": {"$ref": "#/$defs/value"}},
        "required": ["a", "b"],
    }
    fields = held_to(schema) | sampling("qwen3", 1) | {"thinking_token_budget": 0}
    text = choice_of(random_server("qwen3"), **fields)["message"]["content"]
    assert json.loads(text) == {"a": "inner", "b": "outer"}


def test_a_choice_that_reasoning_would_shorten_is_refused(random_server):
    request = {"messages": user("h"), "guided_choice": ["a", "\nb"]}
    assert_refused(random_server("qwen3").post(CHAT, request), "'guided_choice[1]'", "line break")


def nested(levels):
    return {"items": nested(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "float"}, ".a.type' must be"),
        ({"minLength": "3"}, ".a.minLength' must be"),
        ({"required": True}, ".a.required' must be"),
        ({"anyOf": [{}, 3]}, ".a.anyOf[1]' must be a schema"),
        ({"$ref": "#/$defs/none"}, ".a.$ref' points to nothing"),
        ({"$ref": "other.json"}, ".a.$ref' must point into"),
        ({"$ref": "#/properties/a"}, "refers to itself"),
        ({"$ref": "#"}, "no value satisfies"),
        ({"minimum": 2, "maximum": 1}, "no value satisfies"),
        ({"pattern": "ab(c"}, ".a.pattern' is no regular expression: it has no ')' at byte 4"),
        (nested(70), "more than 64 levels"),
        ({"properties": {str(n): {} for n in range(1001)}}, ".a.properties' has more than 1000"),
        ({"enum": [f"{n:040}" for n in range(20000)]}, "is too large"),
        ({"allOf": [{"anyOf": [{"minimum": n} for n in range(9)]} for _ in range(9)]}, "too large"),
    ],
)
def test_a_bad_schema_is_refused_with_its_place(server, schema, words):
    outer = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    answer = server.post(CHAT, saying("h", **held_to(outer, strict=False)))
    assert_refused(answer, "'response_format.json_schema.schema", words)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": {"const": 1}}, "not"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "number", "multipleOf": 0.01}, "multipleOf"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"pattern": "^(?=a)\\w+$"}, "pattern"),
        ({"pattern": "^((a{50}){50}){50}$"}, "pattern"),
        ({"pattern": "^a+b+$", "maxLength": 4}, "maxLength"),
        ({"format": "email", "maxLength": 40}, "format"),
        ({"format": "date", "minLength": 11}, "format"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_the_request_is_strict(server, schema, keyword):
    outer = {"type": "object", "properties": {"a": schema}}
    for strict in (True, False):
        call = {"tools": [tool("f", outer, strict=strict)], "tool_choice": "required"}
        for fields in (held_to(outer, strict), call):
            answer = server.post(CHAT, saying("h", max_tokens=1, **fields))
            if strict:
                assert_refused(answer, f".properties.a.{keyword}' cannot be enforced")
            else:
                assert answer.status == 200


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_grammar": "root ::= missing"}, "'guided_grammar' does not compile"),
        ({"guided_grammar": 'root ::= Regex("a")'}, "it has a macro"),
        ({"guided_grammar": f'root ::= "{"a" * 20000}"{{100}}'}, "it grows by more than"),
        ({"guided_choice": [1]}, "'guided_choice[0]' must be"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "another form"),
        ({"tool_choice": "required"}, "there is no tool"),
        ({"tool_choice": {"type": "tool", "name": "g"}, "tools": [tool("f", {})]}, "names no tool"),
        ({"logit_bias": {"99999": 1}}, "'logit_bias' must be"),
        ({"logit_bias": {"5": 101}}, "'logit_bias.5'"),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused(server, fields, words):
    assert_refused(server.post(CHAT, saying("h", **fields)), words)


def test_damaged_schemas_end_no_server_and_get_no_invalid_answer(random_server):
    statuses = []
    for seed in range(300):
        schema = damaged(random_schema(seed), Random(seed))
        fields = held_to(schema) | sampling("granite3", seed) | {"max_tokens": 200}
        answer = random_server("granite3").post(CHAT, saying("h", **fields))
        statuses.append(answer.status)
        is_whole = answer.status == 200 and answer.json["choices"][0]["finish_reason"] == "stop"
        if is_whole and Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema):
            check(answer.json["choices"][0]["message"]["content"], schema)
    assert set(statuses) == {200, 400}


def test_others_are_served_while_schemas_compile(start, test_data, tmp_path):
    packed = test_data / "tokenizers/qwen3.tokenizer.json.xz"
    with start(*random_model.with_published_tokenizer(tmp_path, packed, 151936)) as server:
        choice_of(server, **held_to(CITY))
        slow = [held_to({"pattern": f"^{n}" + ".{1,120}-" * 12 + "$"}) for n in range(4)]
        with ExitStack() as stack:
            waiting = [stack.enter_context(server.begin(CHAT, saying("h", **one))) for one in slow]
            assert json.loads(choice_of(server, **held_to(CITY))["message"]["content"]) == OSLO
            with server.begin(COMPLETIONS, saying("h", stream=True, max_tokens=20)) as stream:
                read_until(stream, b"[DONE]")
            for connection in waiting:
                connection.setblocking(False)
                with pytest.raises(BlockingIOError):
                    connection.recv(1)


@pytest.mark.parametrize("path", [COMPLETIONS, RESPONSES, MESSAGES, CHAT])
def test_biases_and_bounds_on_the_end_count_on_every_route(server, path):
    ids = token_ids()
    assert said(server, path, saying("h", max_tokens=2, logit_bias={ids[b"a"]: 100})) == "aa"
    ending = {"logit_bias": {ids[END.encode()]: 100}}
    assert said(server, path, saying("e", min_tokens=2, **ending)) == "tick tock "
    assert said(server, path, saying("e", ignore_eos=True, max_tokens=2, **ending)) == 2 * END
