#include "text/element_readings.h"

#include <algorithm>
#include <functional>
#include <set>

namespace moerun {
namespace {

class ElementReadings {
 public:
  ElementReadings(const Syntax& syntax, const Json& tools, std::string text)
      : syntax_(syntax), tags_(*syntax.elements), tools_(tools), text_(std::move(text)) {}

  bool rival(const std::vector<WrittenCall>& written, bool is_intact) {
    written_ = written;
    allowed_ = is_intact ? 0 : 1000;
    for (const WrittenCall& call : written) {
      for (const Json& value : call.arguments) {
        allowed_ += unpaired_tags(value.is_string() ? value.get<std::string>() : value.dump());
      }
    }
    return block({.may_slip = is_intact});
  }

 private:
  struct Way {
    std::size_t at = 0;
    std::vector<WrittenCall> calls{};
    int faults = 0;
    bool may_slip = false;
    bool just_missed = false;
  };

  using Next = std::function<bool(const Way&)>;

  [[nodiscard]] int unpaired_tags(std::string_view value) const {
    const std::string_view opens_value =
        tags_.value_start.empty() ? tags_.key_start : tags_.value_start;
    int unpaired = 0;
    for (const auto& [start, end] : {std::pair(syntax_.block_starts[0], syntax_.block_end),
                                     {tags_.call_start, tags_.call_end},
                                     {tags_.key_start, tags_.key_end},
                                     {opens_value, tags_.value_end}}) {
      int open = 0;
      for (std::size_t at = 0; at < value.size() && !end.empty(); ++at) {
        open += value.substr(at).starts_with(start) ? 1 : 0;
        if (value.substr(at).starts_with(end)) {
          open > 0 ? --open : ++unpaired;
        }
      }
      unpaired += open;
    }
    return unpaired;
  }

  [[nodiscard]] std::size_t past_blanks(std::size_t at) const {
    return std::min(text_.find_first_not_of(" \n", at), text_.size());
  }

  [[nodiscard]] bool is_at(std::size_t at, std::string_view tag) const {
    return std::string_view(text_).substr(at).starts_with(tag);
  }

  // Goes on past the tag, which may be there once, twice or not at all.
  [[nodiscard]] bool tag(Way way, std::string_view text, const Next& next) const {
    if (text.empty() || way.faults > allowed_) {
      return way.faults <= allowed_ && next(way);
    }
    Way slipped = way;
    ++slipped.faults;
    slipped.just_missed = std::exchange(slipped.may_slip, false);
    if ((way.may_slip || way.just_missed) && next(slipped)) {
      return true;
    }
    if (!is_at(past_blanks(way.at), text)) {
      return false;
    }
    way.at = past_blanks(way.at) + text.size();
    way.just_missed = slipped.just_missed = false;
    slipped.at = past_blanks(way.at) + text.size();
    return next(way) || (way.may_slip && is_at(past_blanks(way.at), text) && next(slipped));
  }

  // Goes on past a name and the tag that starts it. Tools that were not offered count too.
  [[nodiscard]] bool named(const Way& way, std::string_view start, const Json& known,
                           const std::function<bool(Way, const std::string&)>& next) const {
    if (tags_.name_end.empty()) {
      return tag(way, start, [&](Way after) {
        const std::size_t begin = past_blanks(after.at);
        after.at = std::min(text_.find_first_of("<\n", begin), text_.size());
        while (is_at(after.at, "< ")) {
          after.at = std::min(text_.find_first_of("<\n", after.at + 1), text_.size());
        }
        return next(after, text_.substr(begin, after.at - begin));
      });
    }
    std::set<std::string> names;
    for (const auto& [name, schema] : known.items()) {
      names.insert(name);
    }
    if (is_at(past_blanks(way.at), start)) {
      const std::size_t begin = past_blanks(way.at) + start.size();
      names.insert(text_.substr(begin, text_.find(tags_.name_end, begin) - begin));
    }
    return std::ranges::any_of(names, [&](const std::string& name) {
      return tag(way, fmt::format("{}{}{}", start, name, tags_.name_end),
                 [&](const Way& after) { return next(after, name); });
    });
  }

  // Prose with no tags may come between blocks.
  [[nodiscard]] bool block(const Way& way) const {
    if (past_blanks(way.at) == text_.size()) {
      return way.faults <= allowed_ && way.calls != written_;
    }
    for (std::size_t at = way.at; at < text_.size() && (at == 0 || !way.calls.empty()); ++at) {
      Way later = way;
      later.at = at;
      if (at > way.at && text_[at - 1] == '<') {
        break;
      }
      if (tag(later, syntax_.block_starts[0], [&](const Way& after) { return call(after); })) {
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] bool call(const Way& way) const {
    return named(way, tags_.call_start, tools_, [&](Way after, const std::string& name) {
      after.calls.push_back({name});
      return arguments(after);
    });
  }

  [[nodiscard]] bool arguments(const Way& way) const {
    const Json tool = tools_.value(way.calls.back().name, Json::object());
    const Json& given = way.calls.back().arguments;
    const Json properties = tool.value("properties", Json::object());
    const auto end_block = [&](const Way& after) {
      return (syntax_.lists_calls && call(after)) ||
             tag(after, syntax_.block_end, [&](const Way& closed) { return block(closed); });
    };
    if (tag(way, tags_.call_end, end_block)) {
      return true;
    }
    return named(way, tags_.key_start, properties, [&](const Way& keyed, const std::string& key) {
      const bool is_text = !properties.contains(key) ||
                           resolved(properties[key], tool).value("type", Json()) == "string";
      return !key.empty() && !given.contains(key) &&
             tag(keyed, tags_.key_end, [&](const Way& after) {
               return tag(after, tags_.value_start,
                          [&](const Way& opened) { return value(opened, key, is_text); });
             });
    });
  }

  [[nodiscard]] bool value(const Way& way, const std::string& key, bool is_text) const {
    for (std::size_t end = text_.find('<', way.at); end != text_.npos;
         end = text_.find('<', end + 1)) {
      std::string text = text_.substr(way.at, end - way.at);
      const std::string_view said =
          std::string_view(text).substr(0, text.find_last_not_of('\n') + 1);
      if (!is_at(end, tags_.value_end) && (!way.may_slip || said.ends_with(tags_.value_end))) {
        continue;
      }
      if (tags_.pads_values) {
        text.erase(0, text.starts_with('\n') ? 1 : 0);
        text.resize(text.size() - (text.ends_with('\n') ? 1 : 0));
      }
      Way after = way;
      after.at = end;
      after.just_missed = false;
      after.faults += unpaired_tags(text);
      if (after.faults <= allowed_ && (is_text || Json::accept(text))) {
        after.calls.back().arguments[key] = is_text ? Json(text) : Json::parse(text);
        if (tag(after, tags_.value_end, [&](const Way& closed) { return arguments(closed); })) {
          return true;
        }
      }
    }
    return false;
  }

  const Syntax& syntax_;
  const ElementTags& tags_;
  const Json& tools_;
  std::string text_;
  std::vector<WrittenCall> written_;
  int allowed_ = 0;  // Faults: unpaired tags and slips.
};

}  // namespace

bool has_other_reading(const Syntax& syntax, const Json& tools, std::string text,
                       const std::vector<WrittenCall>& written, bool is_intact) {
  return ElementReadings(syntax, tools, std::move(text)).rival(written, is_intact);
}

}  // namespace moerun
