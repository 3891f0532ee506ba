#include "text/grammar/pattern.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "base/files.h"
#include "text/take_prefix.h"
#include "text/utf8.h"

namespace moerun::grammar {
namespace {

constexpr int kMaxGroupDepth = 32;
// Past this, xgrammar tries every token at every step, unless the pattern is a Run.
constexpr int kMaxCount = 128;
constexpr char32_t kLastCharacter = 0x10ffff;

using Range = std::pair<char32_t, char32_t>;  // Both ends count.
using Ranges = std::vector<Range>;

Ranges complement(Ranges ranges) {
  std::ranges::sort(ranges);
  Ranges gaps;
  char32_t next = 0;
  for (const auto& [first, last] : ranges) {
    if (first > next) {
      gaps.emplace_back(next, first - 1);
    }
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) {
    gaps.emplace_back(next, kLastCharacter);
  }
  return gaps;
}

Ranges without(const Ranges& ranges, const Ranges& removed) {
  Ranges others = complement(ranges);
  others.insert(others.end(), removed.begin(), removed.end());
  return complement(others);
}

// Where UTF-8 gets longer, a range skips a character, or else xgrammar would take overlong forms.
std::string class_of(const Ranges& ranges) {
  constexpr std::array<Range, 4> kLengths{
      {{0, 0x7f}, {0x80, 0x7ff}, {0x800, 0xffff}, {0x10000, kLastCharacter}}};
  std::string text = "[";
  for (const auto& [first, last] : ranges) {
    for (const auto& [lowest, highest] : kLengths) {
      const char32_t start = first < lowest ? lowest + 1 : first;
      if (start <= std::min(last, highest)) {
        text += fmt::format("\\u{{{:x}}}-\\u{{{:x}}}", unsigned{start},
                            unsigned{std::min(last, highest)});
      }
    }
  }
  return text + "]";
}

std::string negated_class_of(const Ranges& ranges) {
  std::string text = "[^";
  for (const auto& [first, last] : complement(ranges)) {
    text += fmt::format("\\U{:08x}-\\U{:08x}", unsigned{first}, unsigned{last});
  }
  return text + "]";
}

std::string json_escape_of(char32_t character) {
  const std::string string = Json(utf8_of(character)).dump();
  std::string text;
  for (const char byte : string.substr(1, string.size() - 2)) {
    text += fmt::format("\\x{:02x}", int{byte});
  }
  return text;
}

// Of \d, \s or \w.
Ranges ranges_named(char name) {
  if (name == 'd') {
    return {{'0', '9'}};
  }
  return name == 's' ? Ranges{{'\t', '\r'}, {' ', ' '}}
                     : Ranges{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
}

// Of \D, \S or \W. Validators differ on the digits, spaces and letters outside ASCII.
Ranges ranges_not_named(char name) {
  Ranges ranges = ranges_named(name);
  if (name == 's') {
    ranges.insert(ranges.end(), {{0x1c, 0x1f}, {0x85, 0x85}, {0xa0, 0xa0}, {0x1680, 0x1680}});
    ranges.insert(ranges.end(), {{0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f}});
    ranges.insert(ranges.end(), {{0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff}});
  } else if (name == 'w') {
    ranges.emplace_back(0x80, kLastCharacter);
  }
  return complement(ranges);
}

struct Part {
  std::string text{};
  std::int64_t size = 0;
  std::optional<Pattern::Run> run{};
};

class Reader {
 public:
  Reader(std::string_view source, PatternUse use) : source_(source), rest_(source), use_(use) {}

  Part read() {
    Part all = alternatives(0, /*is_first=*/true);
    if (!rest_.empty()) {
      reject("a ')' that closes nothing");
    }
    if (!all.run || use_ == PatternUse::whole_text) {
      check_size(all);
    }
    return all;
  }

 private:
  [[nodiscard]] std::string place_of(std::string_view what) const {
    return fmt::format("it has {} at byte {}", what, source_.size() - rest_.size());
  }
  [[noreturn]] void reject(std::string_view what) const { throw Error(place_of(what)); }
  [[noreturn]] void refuse(std::string_view what) const { throw Unenforceable(place_of(what)); }

  void check_size(const Part& part) const {
    if (largest_count_ > kMaxCount) {
      refuse(fmt::format("a count over {}", kMaxCount));
    }
    if (part.size > kMaxPatternSize) {
      refuse(fmt::format("more than {} characters, with its counts written out,", kMaxPatternSize));
    }
  }

  bool take(std::string_view text) { return take_prefix(rest_, text); }
  [[nodiscard]] bool is_at_one_of(std::string_view bytes) const {
    return !rest_.empty() && bytes.find(rest_.front()) != std::string_view::npos;
  }

  // `is_first` says that nothing can come before it.
  Part alternatives(int depth, bool is_first) {
    Part all = sequence(depth, is_first);
    while (take("|")) {
      const Part next = sequence(depth, is_first);
      all = {all.text + "|" + next.text, all.size + next.size};
    }
    return all;
  }

  Part sequence(int depth, bool is_first) {
    const int starts_before = starts_;
    const int ends_before = ends_;
    Part all;
    while (!rest_.empty() && !is_at_one_of("|)")) {
      if (take("^")) {
        ++starts_;
        if (!is_first || !all.text.empty()) {
          refuse("a '^' that is not at the start");
        }
      } else if (take("$")) {
        ++ends_;
      } else if (ends_ > ends_before) {
        refuse("a '$' that is not at the end");
      } else {
        const int anchors = starts_ + ends_;
        Part next = atom(depth, is_first && all.text.empty());
        next = with_count(std::move(next), starts_ + ends_ > anchors);
        all = all.text.empty() ? next : Part{all.text + next.text, all.size + next.size};
      }
    }
    const bool has_start = starts_ > starts_before;
    if (depth == 0 && use_ != PatternUse::whole_text && has_start != (ends_ > ends_before)) {
      const std::string any = characters(complement({{'\n', '\n'}})).text + "*";
      all = {has_start ? all.text + any : any + all.text, all.size + 1};
    }
    return all;
  }

  Part atom(int depth, bool is_first) {
    if (is_at_one_of("*+?")) {
      reject("nothing to repeat");
    }
    if (take("(")) {
      return group(depth + 1, is_first);
    }
    if (take(".")) {
      return characters(complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    }
    return characters(take("[") ? bracketed() : one_or_named());
  }

  Part group(int depth, bool is_first) {
    if (depth > kMaxGroupDepth) {
      reject(fmt::format("groups more than {} deep", kMaxGroupDepth));
    }
    if (take("?=") || take("?!") || take("?<=") || take("?<!")) {
      refuse("a lookaround");
    }
    if (take("?<") || take("?P<")) {
      rest_.remove_prefix(std::min(rest_.find('>'), rest_.size()));
      take(">");
    } else if (!take("?:") && take("?")) {
      refuse("a flag");
    }
    const Part inner = alternatives(depth, is_first);
    if (!take(")")) {
      reject("no ')'");
    }
    check_size(inner);
    return {"(" + inner.text + ")", inner.size + 1};
  }

  std::optional<int> number(int base, std::size_t most_digits) {
    const std::string_view digits = rest_.substr(0, most_digits);
    unsigned value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base);
    rest_.remove_prefix(end - digits.begin());
    return error == std::errc() ? std::optional<int>(value) : std::nullopt;
  }

  // The least and the most. A brace that starts no count is a character.
  std::optional<std::pair<int, std::optional<int>>> count() {
    if (is_at_one_of("*+?")) {
      const char sign = pop_front(rest_).front();
      return std::pair(sign == '+' ? 1 : 0, sign == '?' ? std::optional(1) : std::nullopt);
    }
    const std::string_view before = rest_;
    if (take("{")) {
      const std::optional<int> least = number(10, 9);
      const std::optional<int> most = take(",") ? number(10, 9) : least;
      if ((least || most) && take("}")) {
        return std::pair(least.value_or(0), most);
      }
    }
    rest_ = before;
    return std::nullopt;
  }

  Part with_count(Part part, bool has_anchor) {
    const auto times = count();
    if (!times) {
      return part;
    }
    const auto [least, most] = *times;
    take("?");
    if (least > most.value_or(least)) {
      reject("a count that runs backward");
    }
    if (has_anchor) {
      refuse("an anchor that repeats");
    }
    largest_count_ = std::max(largest_count_, most.value_or(least));
    part.size *= std::max(most.value_or(least + 1), 1);
    const std::string once = part.text;
    if (most) {
      part.text += fmt::format("{{{},{}}}", least, *most);
    } else if (least == 0) {
      part.text = part.run ? once + "*" : fmt::format("({}+){{0,1}}", once);
    } else {
      part.text = least == 1 ? once + "+" : fmt::format("{0}{{{1}}}{0}+", once, least - 1);
    }
    if (part.run) {
      part.run = {part.run->characters, least, most};
    } else {
      check_size(part);
    }
    return part;
  }

  Ranges bracketed() {
    const bool is_negated = take("^");
    Ranges ranges;
    while (!take("]")) {
      Ranges next = one_or_named();
      const auto is_one = [](const Ranges& some) {
        return some.size() == 1 && some[0].first == some[0].second;
      };
      if (is_one(next) && !rest_.starts_with("-]") && take("-")) {
        const Ranges last = one_or_named();
        if (!is_one(last) || last[0].first < next[0].first) {
          reject("a bad range");
        }
        next[0].second = last[0].first;
      }
      ranges.insert(ranges.end(), next.begin(), next.end());
    }
    return is_negated ? complement(ranges) : ranges;
  }

  // A character, or a class such as \d.
  Ranges one_or_named() {
    const bool is_escaped = take("\\");
    if (rest_.empty()) {
      reject("an end that comes too soon");
    }
    char32_t character = code_point_of(pop_front(rest_));
    if (is_escaped && character < 0x80 && std::isalnum(static_cast<int>(character)) != 0) {
      const auto name = static_cast<char>(character);
      if (name == 'd' || name == 's' || name == 'w') {
        return ranges_named(name);
      }
      if (name == 'D' || name == 'S' || name == 'W') {
        return ranges_not_named(static_cast<char>(std::tolower(name)));
      }
      character = escaped(name);
    }
    return {{character, character}};
  }

  char32_t escaped(char name) {
    if (const std::size_t place = std::string_view("tnvfr").find(name);
        place != std::string_view::npos) {
      return '\t' + place;
    }
    if (name == '0') {
      return 0;
    }
    if (name != 'x' && name != 'u') {
      refuse(fmt::format("\\{}", name));
    }
    const bool is_braced = take("{");
    const std::optional<int> code = number(16, is_braced ? 6 : name == 'x' ? 2 : 4);
    if (!code || std::cmp_greater(*code, unsigned{kLastCharacter}) || (is_braced && !take("}"))) {
      reject("a bad escape");
    }
    return *code;
  }

  // A class loses kTagSign. In JSON it also loses what needs an escape, unless that is all.
  [[nodiscard]] Part characters(const Ranges& given) const {
    const Ranges ranges = without(given, {{1, 1}, {0xd800, 0xdfff}});
    if (ranges.empty()) {
      refuse("a class with no character");
    }
    const Ranges plain = use_ == PatternUse::quoted_string
                             ? without(ranges, {{0, 0x1f}, {'"', '"'}, {'\\', '\\'}})
                             : ranges;
    if (!plain.empty()) {
      return {class_of(plain), 1, Pattern::Run{negated_class_of(plain), 1, 1}};
    }
    std::string escapes;
    for (const auto& [first, last] : ranges) {
      for (char32_t character = first; character <= last; ++character) {
        escapes.append(escapes.empty() ? "(" : "|").append(json_escape_of(character));
      }
    }
    return {escapes + ")", 2};
  }

  std::string_view source_;
  std::string_view rest_;
  PatternUse use_;
  int starts_ = 0;  // The anchors so far.
  int ends_ = 0;
  int largest_count_ = 0;
};

}  // namespace

Pattern read_pattern(std::string_view source, PatternUse use) {
  if (source.size() > kMaxPatternBytes) {
    fail("it has more than {} bytes", kMaxPatternBytes);
  }
  Part all = Reader(source, use).read();
  return {std::move(all.text), all.size, std::move(all.run)};
}

}  // namespace moerun::grammar
