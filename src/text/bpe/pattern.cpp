#include "text/bpe/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <new>
#include <optional>

#include "base/fail.h"
#include "text/bpe/regex_syntax.h"
#include "text/utf8.h"

namespace moerun::bpe {
namespace {

template <auto Free>
struct FreeWith {
  void operator()(auto* resource) const { Free(resource); }
};

// What a search writes to. The stack is address space until a repeated group needs it.
struct Workspace {
  static constexpr std::size_t kFirstStackBytes = 32U << 10U;
  static constexpr std::size_t kMostStackBytes = 64U << 20U;

  Workspace() {
    if (!match || !context) {
      throw std::bad_alloc();
    }
    pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
  }

  std::unique_ptr<pcre2_match_data, FreeWith<pcre2_match_data_free>> match{
      pcre2_match_data_create(1, nullptr)};
  std::unique_ptr<pcre2_match_context, FreeWith<pcre2_match_context_free>> context{
      pcre2_match_context_create(nullptr)};
  std::unique_ptr<pcre2_jit_stack, FreeWith<pcre2_jit_stack_free>> stack{
      pcre2_jit_stack_create(kFirstStackBytes, kMostStackBytes, nullptr)};
};

// PCRE2's fixed limit would refuse a long run that a pattern crosses a few times. One that grows
// with the text still stops a pattern that backtracks without end.
std::uint32_t step_limit(std::size_t text_bytes) {
  return std::min<std::uint64_t>(10'000'000 + 32 * std::uint64_t{text_bytes},
                                 std::numeric_limits<std::uint32_t>::max());
}

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

struct Span {
  std::size_t begin;
  std::size_t end;
};

}  // namespace

struct Pattern::Compiled {
  std::unique_ptr<pcre2_code, FreeWith<pcre2_code_free>> code;
  std::string place;

  [[nodiscard]] std::optional<Span> search(std::string_view text, std::size_t from) const {
    thread_local const Workspace workspace;
    pcre2_set_match_limit(workspace.context.get(), step_limit(text.size()));
    // PCRE2's own UTF-8 check would read the rest of the text again at every match.
    const int result =
        pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                    PCRE2_NO_UTF_CHECK, workspace.match.get(), workspace.context.get());
    if (result == PCRE2_ERROR_NOMATCH) {
      return std::nullopt;
    }
    if (result < 0) {
      fail("{} cannot be matched against this text: {}", place, describe(result));
    }
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(workspace.match.get());
    return Span{bounds[0], bounds[1]};
  }
};

Pattern Pattern::read(const Field& field) {
  const Field regex = field["Regex"];
  if (!regex) {
    return literal(field["String"].text(), field.place());
  }
  return {translate_regex(regex), regex.place()};
}

Pattern Pattern::literal(std::string_view text, const std::string& place) {
  return {escape_regex(text), place};
}

Pattern::Pattern(std::string_view expression, std::string place) {
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  auto compiled = std::make_shared<Compiled>();
  compiled->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()),
                                     expression.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE,
                                     &error, &error_offset, nullptr));
  if (!compiled->code) {
    fail("{} is not a valid regular expression: {}", place, describe(error));
  }
  // Where the system forbids executable memory this fails, and PCRE2 interprets the pattern.
  pcre2_jit_compile(compiled->code.get(), PCRE2_JIT_COMPLETE);
  compiled->place = std::move(place);
  compiled_ = std::move(compiled);
}

void Pattern::partition(std::string_view text, const Visitor& visit) const {
  if (text.empty()) {
    return;
  }
  std::size_t visited = 0;
  std::size_t from = 0;
  bool has_matched = false;
  while (const std::optional<Span> match = compiled_->search(text, from)) {
    if (has_matched && match->end == visited) {  // An empty match may not touch the one before.
      if (from == text.size()) {
        break;
      }
      from += first_character(text.substr(from)).size();
      continue;
    }
    if (match->begin > visited) {
      visit(text.substr(visited, match->begin - visited), false);
    }
    visit(text.substr(match->begin, match->end - match->begin), true);
    has_matched = true;
    visited = match->end;
    from = match->end;
  }
  if (visited < text.size()) {
    visit(text.substr(visited), false);
  }
}

bool Pattern::occurs_in(std::string_view text) const {
  return compiled_->search(text, 0).has_value();
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string replaced;
  partition(text, [&](std::string_view part, bool is_match) {
    replaced += is_match ? replacement : part;
  });
  return replaced;
}

}  // namespace moerun::bpe
