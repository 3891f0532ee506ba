// The expected outputs are those of Python's Jinja, as transformers configures it.
#include <gtest/gtest.h>

#include <string>
#include <thread>

#include "base/error.h"
#include "text/jinja/template.h"

namespace moerun::jinja {
namespace {

struct Case {
  std::string_view source;
  std::string_view expected;
};

std::string render(std::string_view source, std::int64_t max_steps = kMaxSteps) {
  Dict variables;
  variables.set("given", "{{ 1 }}");
  return Template(source, "test").render(variables, max_steps);
}

void expect_outputs(std::initializer_list<Case> cases) {
  for (const auto& [source, expected] : cases) {
    EXPECT_EQ(render(source), expected) << source;
  }
}

void expect_errors(std::initializer_list<Case> cases, std::int64_t max_steps = kMaxSteps) {
  for (const auto& [source, expected] : cases) {
    try {
      render(source, max_steps);
      ADD_FAILURE() << "no error from " << source.substr(0, 200);
    } catch (const Error& error) {
      EXPECT_NE(std::string_view(error.what()).find(expected), std::string_view::npos)
          << error.what() << " lacks " << expected;
    }
  }
}

std::string repeated(std::string_view text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) {
    all += text;
  }
  return all;
}

// A template that assigns `next` to ns.a many times.
std::string iterated(const std::string& first, const std::string& next) {
  return "{% set ns = namespace(a=" + first +
         ") %}{% for i in range(100000) %}{% set ns.a = " + next + " %}{% endfor %}";
}

TEST(Jinja, Whitespace) {
  expect_outputs({
      {"a\n  {% if 1 %}\n  b\n  {% endif %}\nc\n\n", "a\n  b\nc\n"},
      {"a {% if 1 %} b {% endif %} c", "a  b  c"},
      {"a \n {{- 1 -}} \n\u00a0b", "a1b"},
      {"  {%+ if 1 +%}\na{% endif %}", "  \na"},
      {"  {{ 1 }}\n  {# c #}\nb {#- c -#} d", "  1\nbd"},
      {"a\r\n{% if 1 %}\r\n{{ 'b\r\nc' }}\r{% endif %}\r\n", "a\nb\nc\n"},
      {"{% raw %}{{ a }}{% if %}\n  {% endraw %}\nb", "{{ a }}{% if %}\nb"},
  });
}

TEST(Jinja, Literals) {
  expect_outputs({
      {R"({{ 'a' 'b\x41\u00e9\101\q' }})", R"(abAéA\q)"},
      {"{{ {'a': {'b': '}}'}} }}", "{'a': {'b': '}}'}}"},
      {"{{ none, true, (1,), [], 1_000 }}", "(None, True, (1,), [], 1000)"},
      {"{{ 1.0, 1e15, 1e16, 0.0001, 1e-5, -0.0 }}",
       "(1.0, 1000000000000000.0, 1e+16, 0.0001, 1e-05, -0.0)"},
      {R"({{ ["it's", '"\'', 'é\n\u200b'] }})", R"(["it's", '"\'', 'é\n\u200b'])"},
      {"{{ {1: 'a', 1.0: 'b', none: 2}.items() }}", "dict_items([(1, 'b'), (None, 2)])"},
  });
}

TEST(Jinja, Operators) {
  expect_outputs({
      {"{{ -7 // 2, -7 % 3, 7 / 2, 7.5 // -2, 2 ** 70 }}",
       "(-4, 2, 3.5, -4.0, 1180591620717411303424)"},
      {"{{ -2 ** 2, 2 ** 3 ** 2, 1 ~ 2 * 3, true + 1 }}", "(4, 64, '16', 2)"},
      {"{{ 'ab' * 2, [1] + [2], 1 < 2 < 2, [1, 2] < [1, 3] }}", "('abab', [1, 2], False, True)"},
      {"{{ 0 or '', 1 and 'a', not 1 in [2], 'b' not in 'ab' }}", "('', 'a', True, False)"},
      {"{{ {'a': 1, 'b': 2} == {'b': 2.0, 'a': true} }}", "True"},
      {"{{ 1 if 0 }}|{{ 1 if 0 else 2 if 0 else 3 }}", "|3"},
      {"{{ '%s-%d%%' % ([1], 2.5), '{}{a}'.format(1, a=2) }}", "('[1]-2%', '12')"},
      {"{{ '<' + '<'|safe, '<' ~ '<'|safe }}", "(Markup('&lt;<'), '<<')"},
      {"{% set a = 'x' + 'y' %}{{ a + '1', a + '2', a + a, a }}", "('xy1', 'xy2', 'xyxy', 'xy')"},
  });
}

TEST(Jinja, Strings) {
  expect_outputs({
      {"{% set s = 'aé中😀' %}{{ s|length, s[-1], s[1:3], s[::-2] }}", "(4, '😀', 'é中', '😀é')"},
      {"{{ 'é中é'.find('é', 1), 'é中é'.rfind('中'), 'é中é'.strip('é') }}", "(2, 1, '中')"},
      {"{{ ' a b  c '.split(), ' a b  c '.rsplit(none, 1) }}", "(['a', 'b', 'c'], [' a b', 'c'])"},
      {"{{ 'a,b,,c'.split(',', 2), 'a=b=c'.rpartition('=') }}",
       "(['a', 'b', ',c'], ('a=b', '=', 'c'))"},
      {"{{ 'aaa'.replace('a', 'b', 2), 'é中'|replace('', '-') }}", "('bba', '-é-中-')"},
      {"{{ 'ab'.startswith(('x', 'a')), 'ab'.removesuffix('b') }}", "(True, 'a')"},
      {"{{ 'straße'|upper, 'ΟΔΟΣ'|lower, 'éA b'|capitalize }}", "('STRASSE', 'οδος', 'Éa b')"},
      {R"({{ "it's a-b"|title, "it's a-b".title() }})", R"(("It's A-B", "It'S A-B"))"},
      {R"({{ '\u3000a\x1f'|trim, 'a\r\nb\n'.splitlines() }})", "('a', ['a', 'b'])"},
      {R"({{ 'a\n\nb'|indent(2) }}|{{ 'a\n\nb'|indent('>', true, true) }})", "a\n\n  b|>a\n>\n>b"},
  });
}

TEST(Jinja, Numbers) {
  expect_outputs({
      {"{{ ' 1_2 '|int, '2.9'|int, 'x'|int(7), '1e3'|float }}", "(12, 2, 7, 1000.0)"},
      {"{{ 2.675|round(2), 2.5|round, 2.1|round(0, 'ceil'), -3|abs }}", "(2.67, 2.0, 3.0, 3)"},
  });
}

TEST(Jinja, Collections) {
  expect_outputs({
      {"{{ [1, 2, 3][-2:], [1, 2, 3][::-1], range(5, 0, -2)|list }}",
       "([2, 3], [3, 2, 1], [5, 3, 1])"},
      {"{{ ['b', 'A', 'a']|sort, ['b', 'A', 'a']|unique|list }}", "(['A', 'a', 'b'], ['b', 'A'])"},
      {"{{ {'b': 1, 'A': 2}|dictsort, [1, 3, 2]|max, [1, 2]|sum }}",
       "([('A', 2), ('b', 1)], 3, 3)"},
      {"{{ [{'a': [1]}, {'a': [2]}]|map(attribute='a.0')|join('+') }}", "1+2"},
      {"{{ [{'a': 1}, {}]|selectattr('a', 'eq', 1)|list }}", "[{'a': 1}]"},
      {"{{ [1, 2]|reject('odd')|map('string')|first, none|select|list }}", "('2', [])"},
      {"{% set g = [1]|select %}{{ g|list, g|list, 1 if g }}", "([1], [], 1)"},
      {"{{ dict({'a': 1}, **{'b': 2}), range(*[1, 3])|list }}", "({'a': 1, 'b': 2}, [1, 2])"},
      {"{% set d = {'items': 1} %}{{ d.items is callable, d['items'] }}", "(True, 1)"},
      {"{{ {}['items'] is defined, {'pop': 1}.pop is defined, {}.get(1) }}", "(True, False, None)"},
  });
}

TEST(Jinja, Json) {
  expect_outputs({
      {R"({{ {'é': ['<&>"\n\x01', 1.0, none], 1: true}|tojson }})",
       R"({"é": ["<&>\"\n\u0001", 1.0, null], "1": true})"},
      {"{{ {'a': [1, []], 'b': {}}|tojson(indent=1) }}",
       "{\n \"a\": [\n  1,\n  []\n ],\n \"b\": {}\n}"},
      {"{{ {'b': 1, 'a': 2}|tojson(separators=(',', ':'), sort_keys=true) }}", R"({"a":2,"b":1})"},
      {"{{ 'é😀'|tojson(ensure_ascii=true) }}", R"("\u00e9\ud83d\ude00")"},
  });
}

TEST(Jinja, UndefinedValues) {
  expect_outputs({
      {"{{ u }}{{ u ~ 1 }}{{ u|length }}{{ u|trim }}{{ [u] }}", "10[Undefined]"},
      {"{{ [][0] is defined, none.a is defined, 'a' in u, u == v }}",
       "(False, False, False, True)"},
      {"{{ u is iterable, u is none, u|default(1), ''|d(2, true) }}", "(True, False, 1, 2)"},
      {"{% for a in u %}{% else %}empty{% endfor %}", "empty"},
      {"{% if 0 %}{{ 1|no_such_filter }}{% endif %}", ""},
  });
}

TEST(Jinja, Loops) {
  expect_outputs({
      {"{% for a in 'xy' %}{{ loop.index, loop.revindex, loop.last }}{% endfor %}",
       "(1, 2, False)(2, 1, True)"},
      {"{% for a in [1, 2] %}{{ loop.previtem }}-{{ loop.nextitem }};{% endfor %}", "-2;1-;"},
      {"{% for a in [1, 2, 3] if a != 3 %}{{ loop.length, loop.last }}{% endfor %}",
       "(2, False)(2, True)"},
      {"{% for k, (a, b) in {1: 'xy'}|items %}{{ k }}{{ b }}{% endfor %}", "1y"},
      {"{% for a in range(5) %}{% if a == 1 %}{% continue %}{% elif a == 3 %}{% break %}{% endif "
       "%}{{ a }}{% endfor %}",
       "02"},
      {"{% for a in [1] %}{% break %}{% else %}else{% endfor %}", "else"},
      {"{% set ns = namespace(go=true) %}{% for a in [1, 2] if ns.go %}{{ a }}{% set ns.go = false "
       "%}{% endfor %}",
       "1"},
  });
}

TEST(Jinja, Scopes) {
  expect_outputs({
      {"{% set a = 1 %}{% for i in 'xy' %}{% set a = a + 1 %}{{ a }}{% endfor %}{{ a }}", "221"},
      {"{% if 1 %}{% set a = 1 %}{% endif %}{{ a }}", "1"},
      {"{% set a | upper %}{% set b = 1 %}x{{ b }}{% endset %}{{ a }}{{ b }}", "X1"},
      {"{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}", "1"},
      {"{% with a = 1 %}{% filter trim %} {{ a }} {% endfilter %}{% endwith %}{{ a }}", "1"},
      {"{% for i in 'x' %}{{ given }}{% endfor %}", "{{ 1 }}"},
      {"{% for i in 'x' %}{{ given }}{% endfor %}{% set given = 1 %}", ""},
  });
}

TEST(Jinja, Macros) {
  expect_outputs({
      {"{% macro m(a, b=a ~ 1) %}{{ a }},{{ b }};{% endmacro %}{{ m(1), m(b=2) }}",
       "('1,11;', ',2;')"},
      {"{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(3) }}", "3210"},
      {"{% macro m() %}{{ a }}{{ i }}{% endmacro %}{% set a = 1 %}{% for i in 'x' %}{{ m() }}{% "
       "endfor %}",
       "1"},
  });
}

TEST(Jinja, SyntaxErrorsGiveTheLine) {
  expect_errors({
      {"\r\n{{ 1 + }}", "test, line 2: expected an expression, found '}}'"},
      {"\n{{ a\n\n", "line 2: '{{' is never closed"},
      {"{{ 'a\n }}", "line 1: a string is never closed"},
      {"{# a", "a comment is never closed"},
      {"{% raw %}", "'raw' is never closed"},
      {"{% if 1 %}\n\na", "line 3: expected 'endif', found the end of the template"},
      {"{% if 1 %}{% endfor %}", "the tag 'endfor' is misplaced"},
      {"{% for a in b %}{% macro m() %}{% break %}", "'break' is outside a loop"},
      {"{{ a ? b }}", "unexpected character '?'"},
      {R"({{ '\xZZ' }})", "a string has a bad escape"},
      {"a\n\xe9t\xe9", "line 2: the template is not UTF-8"},
  });
}

TEST(Jinja, RunTimeErrorsGiveTheLine) {
  expect_errors({
      {"{% if 1 %}\n{{ u.a }}{% endif %}", "test, line 2: 'u' is undefined"},
      {"{% macro m() %}\n{{ 'a' + {}.b }}{% endmacro %}\n{{ m() }}", "line 2: 'b' is undefined"},
      {"{{ 'a' + none }}", "expected another string, found none"},
      {"{% for a in none %}{% endfor %}", "expected a list, found none"},
      {"{{ [1]|select|length }}", "expected a list, found generator"},
      {"{{ u|tojson }}", "'u' is undefined"},
      {"{{ [].append(1) }}", "'append' is undefined"},
      {"{{ 1 // 0 }}", "division by zero"},
      {"{% set a, b = [1] %}", "expected 2 values to unpack, found 1"},
      {"{% set given.a = 1 %}", "expected a namespace, found string"},
      {"{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}", "unexpected argument 'a'"},
      {"{{ raise_exception('No ' ~ 1) }}", "the chat template rejects the conversation: No 1"},
  });
}

TEST(Jinja, UnsupportedConstructsAreErrors) {
  expect_errors({
      {"\n{% include 'a' %}", "line 2: the tag 'include' is not supported"},
      {"{% for a in b recursive %}{% endfor %}", "recursive loops are not supported"},
      {"{% macro m() %}{{ varargs }}{% endmacro %}", "'varargs' is not supported"},
      {"\n{{ 'a'|wordwrap }}", "line 2: the filter 'wordwrap' is not supported"},
      {"{{ 'a' is filter }}", "the test 'filter' is not supported"},
      {"{{ 'a'.zfill(2) }}", "the method 'zfill' is not supported"},
      {"{{ (1).real }}", "attribute 'real' is not supported"},
      {"{{ joiner() }}", "the function 'joiner' is not supported"},
      {"{{ '%5s' % 1 }}", "only %s, %r, %d and %% are supported"},
      {"{{ '{:5}'.format(1) }}", "the format field {:5} is not supported"},
      {"{{ [1]|select }}", "printing a generator is not supported"},
      {"{{ 2 ** 200 }}", "integers beyond 126 bits are not supported"},
      {"{{ '12345678901234567890123'|int }}", "out of range"},
      {"{{ '٣'|int }}", "digits other than 0 to 9"},
      {"{% set ns = namespace() %}{% with %}{% macro m() %}{% endmacro %}{% set ns.m = m %}"
       "{% endwith %}{{ ns.m() }}",
       "after its block has ended"},
  });
}

TEST(JinjaLimits, Nesting) {
  constexpr std::string_view kTooDeep = "nests more than 256 levels deep";
  expect_errors({
      {"{{ " + repeated("(", 10000) + "}}", kTooDeep},
      {"{{ " + repeated("not ", 10000) + "}}", kTooDeep},
      {"{{ " + repeated("-", 10000) + "1 }}", kTooDeep},
      {"{{ 1" + repeated(" + 1", 10000) + " }}", kTooDeep},
      {"{{ a" + repeated("|b", 10000) + " }}", kTooDeep},
      {"{% set " + repeated("(", 10000) + "%}", kTooDeep},
      {repeated("{% if 1 %}", 10000), kTooDeep},
      {iterated("1", "[ns.a]"), kTooDeep},
      {iterated("1", "{1: ns.a}.get"), kTooDeep},
      {iterated("[]", "ns.a|select"), kTooDeep},
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recurses more than 2000 levels"},
  });
}

TEST(JinjaLimits, LeaveRoomForDeepTemplates) {
  expect_outputs({
      {repeated("{% if 1 %}", 250) + "a" + repeated("{% endif %}", 250), "a"},
      {"{{ " + repeated("(", 250) + "1" + repeated(")", 250) + " }}", "1"},
      {"{% macro m(n) %}{{ m(n - 1) if n else 'a' }}{% endmacro %}{{ m(500) }}", "a"},
  });
}

TEST(JinjaLimits, NamespacesMayFormLongChainsAndCycles) {
  EXPECT_EQ(render(iterated("1", "namespace(next=ns.a, root=ns)") + "{{ ns.a.root == ns }}"),
            "True");
}

TEST(JinjaLimits, Size) {
  expect_errors({
      {std::string(kMaxTemplateBytes + 1, 'a'), "longer than 1 MiB"},
      {iterated("'a'", "ns.a ~ ns.a"), "a text is longer than 64 MiB"},
      {"{% set a = 'a' * 10000 %}{% for i in range(10000) %}{{ a }}{% endfor %}", "64 MiB"},
      {"{{ [1] * 10 ** 12 }}", "more than 512 MiB of memory"},
      {"{{ range(10 ** 12) }}", "more than 100000 numbers"},
      {"{{ dict(*range(2000)) }}", "more than 1024 arguments"},
  });
}

TEST(JinjaLimits, Steps) {
  constexpr std::string_view kTooLong = "takes more than 1000000 steps";
  expect_errors(
      {
          {"{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
           kTooLong},
          {"{% set a = [1] %}" + repeated("{% set a = [a, a] %}", 99) + "{{ a == a }}", kTooLong},
          {"{% set a = 'a' * 99999 %}{% for c in a if 'b' in a %}{% endfor %}", kTooLong},
          {"{{ 1 ** (10 ** 30) }}", kTooLong},
      },
      1'000'000);
}

TEST(JinjaLimits, AddingToAStringTakesLinearWork) {
  const std::string source = iterated("''", "ns.a + 'é' + '123456789'") + "{{ ns.a|length }}";
  EXPECT_EQ(render(source, 5'000'000), "1000000");
}

TEST(Jinja, ThreadsShareATemplate) {
  const Template shared(iterated("'a'", "ns.a ~ letter") + "{{ ns.a }}", "test");
  const auto check = [&shared](const char* letter) {
    Dict variables;
    variables.set("letter", letter);
    EXPECT_TRUE(shared.render(variables) == "a" + repeated(letter, 100000));
  };
  const std::jthread other(check, "b");
  check("c");
}

}  // namespace
}  // namespace moerun::jinja
