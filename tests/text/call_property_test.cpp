// Random calls, whose values hold markup, are read back exactly. With any one tag or brace dropped
// or doubled, they are the same calls or content, and never have other arguments.
#include <gtest/gtest.h>

#include <cstdlib>

#include "text/call_writer.h"
#include "text/element_readings.h"
#include "text/scratch_tokenizer.h"

namespace moerun {
namespace {

using Calls = std::vector<WrittenCall>;

struct Dialect {
  const char* name;
  Markup markup;
  bool has_lines = false;
};

class RandomCalls : public testing::TestWithParam<Dialect> {
 protected:
  struct Read {
    Calls calls;
    std::string content;
  };

  // As in prompts, a value spells out special tokens, and has the others as tokens.
  [[nodiscard]] Read read(const Pieces& pieces) const {
    static const std::set<std::string> added{
        "<think>",    "</think>",    "<tool_call>",  "</tool_call>",        "<arg_key>",
        "</arg_key>", "<arg_value>", "</arg_value>", "<minimax:tool_call>", "</minimax:tool_call>"};
    static const Tokenizer tokenizer =
        scratch_tokenizer({"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>",
                           "<|call|>", "<|tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>",
                           "<|tool_call>", "<tool_call|>", "<|\"|>"},
                          {}, added);
    std::string text;
    for (const Piece& piece : pieces) {
      text += piece.kind == Piece::Kind::value ? tokenizer.escape(piece.text) : piece.text;
    }
    ReplyParser parser(tokenizer, {.markup = GetParam().markup, .tools = tools_}, {});
    Read result;
    const auto add = [&](const std::vector<ReplyEvent>& events) {
      for (const ReplyEvent& event : events) {
        if (event.kind == ReplyEvent::Kind::tool_call) {
          result.calls.push_back({event.name, parse_json(event.text, "the arguments")});
        } else {
          result.content += event.text;
        }
      }
    };
    for (const TokenId token : tokenizer.encode_prompt(text, {})) {
      add(parser.add(token));
    }
    add(parser.finish(ReplyEnd::natural));
    return result;
  }

  // Only values with no quotes can give a text two readings.
  [[nodiscard]] bool has_other_reading(const Pieces& pieces, const Calls& calls,
                                       bool is_intact) const {
    const Syntax& syntax = syntax_of(GetParam().markup);
    return syntax.form == CallForm::elements &&
           moerun::has_other_reading(syntax, *tools_, text_of(pieces), calls, is_intact);
  }

  static std::string text_of(const Pieces& pieces) {
    std::string text;
    for (const Piece& piece : pieces) {
      text += piece.text;
    }
    return text;
  }

  static std::string describe(const Pieces& pieces, const Calls& written, const Read& result) {
    std::string text = text_of(pieces);
    for (const Calls* calls : {&written, &result.calls}) {
      text += calls == &written ? "\nwas written for" : "\nbut gave";
      for (const WrittenCall& call : *calls) {
        text += fmt::format(" {}{}", call.name, call.arguments.dump());
      }
    }
    return text;
  }

  // Each call that is missing has become content.
  static bool is_same_or_content(const Calls& written, const Read& result) {
    auto next = written.begin();
    for (const WrittenCall& call : result.calls) {
      next = std::find(next, written.end(), call);
      if (next++ == written.end()) {
        return false;
      }
    }
    return result.calls.size() == written.size() || !result.content.empty();
  }

  // The reply with one tag or brace dropped, alone or with its line break, or doubled.
  static std::vector<Pieces> slips_of(const Pieces& pieces) {
    std::vector<Pieces> slips;
    for (std::ptrdiff_t index = 0; index < std::ssize(pieces); ++index) {
      if (pieces[index].kind != Piece::Kind::structure) {
        continue;
      }
      const bool is_line = (index == 0 || pieces[index - 1].text == "\n") &&
                           index + 1 < std::ssize(pieces) && pieces[index + 1].text == "\n" &&
                           pieces[index - (index > 0 ? 1 : 0)].kind != Piece::Kind::value &&
                           pieces[index + 1].kind == Piece::Kind::layout;
      for (int length = 1; length <= (is_line ? 2 : 1); ++length) {
        Pieces& dropped = slips.emplace_back(pieces);
        dropped.erase(dropped.begin() + index, dropped.begin() + index + length);
        Pieces& doubled = slips.emplace_back(pieces);
        doubled.insert(doubled.begin() + index, pieces.begin() + index,
                       pieces.begin() + index + length);
      }
    }
    return slips;
  }

  std::shared_ptr<const Json> tools_ =
      std::make_shared<Json>(parse_json(kRandomTools, "the tools"));
};

TEST_P(RandomCalls, AreReadBackAndNoSlipChangesTheirArguments) {
  const char* const asked = std::getenv("MOERUN_CALL_ROUNDS");
  const int rounds = asked == nullptr ? 150 : std::stoi(asked);
  const auto [name, markup, has_lines] = GetParam();
  int ambiguous = 0;
  int texts = 0;
  int left_out = 0;
  int mended = 0;
  int failures = 0;
  for (int seed = 0; seed < rounds && failures < 3; ++seed) {
    const bool holds_markup = seed % 4 != 0;
    const Calls calls = CallDrawer(*tools_, markup, has_lines, seed).calls(holds_markup);
    const Pieces pieces = CallWriter(markup, has_lines).write(calls);
    const Read exact = read(pieces);
    const auto fail = [&](const Pieces& text, const Read& result) {
      ++failures;
      ADD_FAILURE() << "seed " << seed << ":\n" << describe(text, calls, result);
    };
    const auto is_ambiguous = [&] {
      return holds_markup && has_other_reading(pieces, calls, true);
    };
    if (exact.calls != calls || !exact.content.empty()) {
      is_ambiguous() ? void(++ambiguous) : fail(pieces, exact);
      continue;
    }
    for (const Pieces& slipped : slips_of(pieces)) {
      ++texts;
      const Read result = read(slipped);
      mended += result.calls == calls ? 1 : 0;
      if (is_same_or_content(calls, result)) {
        continue;
      }
      if (!holds_markup || (!has_other_reading(slipped, calls, false) && !is_ambiguous())) {
        fail(slipped, result);
        break;
      }
      ++left_out;
    }
  }
  fmt::print("{}: of {} replies, {} left out. Of {} slips, {} mended and {} left out\n", name,
             rounds, ambiguous, texts, mended, left_out);
  // Neither leaving texts out nor giving content may be how the test is passed.
  EXPECT_LT(ambiguous, rounds / 5);
  EXPECT_LT(left_out, texts / 20);
  EXPECT_GT(mended, texts / 3);
}

INSTANTIATE_TEST_SUITE_P(
    EachMarkup, RandomCalls,
    testing::Values(
        Dialect{"Qwen3", Markup::tagged, true}, Dialect{"Granite3", Markup::json_list},
        Dialect{"Lfm2", Markup::tagged_python}, Dialect{"Llama4", Markup::bare},
        Dialect{"GptOss", Markup::harmony}, Dialect{"Qwen35", Markup::function_tags, true},
        Dialect{"Glm45", Markup::argument_tags, true}, Dialect{"Glm47", Markup::argument_tags},
        Dialect{"MiniMax", Markup::invoke_tags, true}, Dialect{"Gemma4", Markup::braced}),
    [](const testing::TestParamInfo<Dialect>& dialect) { return dialect.param.name; });

}  // namespace
}  // namespace moerun
