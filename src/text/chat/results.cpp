#include "text/chat/results.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>

namespace moerun::chat {
namespace {

constexpr std::string_view kNoResult = "[This call has no result]";

// Any number of results may repeat a call's label.
constexpr std::size_t kMaxLabelBytes = 256;

// A message, with a place for the result of each of its calls.
struct Entry {
  Message message;
  std::vector<std::optional<Message>> results;
  std::string label{};  // For a result that came too late for its place: the call.
};

struct Place {
  std::size_t entry;
  std::size_t call;
};

class Pairing {
 public:
  void add(Message message) {
    if (message.role == Role::assistant) {
      if (message.calls.empty()) {
        open_from_ = entries_.size();  // An answer has been given without the missing results.
      }
      if (!follows_calls_ || message.calls.empty()) {
        latest_.clear();
      }
    }
    follows_calls_ = !message.calls.empty();
    for (std::size_t call = 0; call < message.calls.size(); ++call) {
      // Some servers number the calls of each reply alike.
      std::deque<Place>& same = by_id_[message.calls[call].id];
      if (!same.empty() && same.back().entry != entries_.size()) {
        same.clear();
      }
      same.push_back({entries_.size(), call});
      latest_.push_back(same.back());
    }
    const std::size_t calls = message.calls.size();
    entries_.push_back({std::move(message), std::vector<std::optional<Message>>(calls)});
  }

  // For a run of results: by id first, and then by their order.
  void add_results(std::span<Message> results) {
    follows_calls_ = false;
    std::vector<Message*> others;
    for (Message& result : results) {
      const std::optional<Place> place = place_by_id(result);
      if (place && place->entry >= open_from_ && !result_at(*place)) {
        result_at(*place) = std::move(result);
      } else {
        others.push_back(&result);
      }
    }
    for (Message* result : others) {
      while (!latest_.empty() && result_at(latest_.front())) {
        latest_.pop_front();
      }
      if (const std::optional<Place> place = place_by_id(*result)) {
        entries_.push_back({std::move(*result), {}, label_of(*place)});
      } else if (!latest_.empty() &&
                 (result->name.empty() || result->name == call_at(latest_.front()).name)) {
        result_at(latest_.front()) = std::move(*result);
      } else {
        entries_.push_back({std::move(*result), {}});
      }
    }
  }

  std::vector<Entry> take() { return std::move(entries_); }

 private:
  std::optional<Message>& result_at(Place place) {
    return entries_[place.entry].results[place.call];
  }
  const Call& call_at(Place place) { return entries_[place.entry].message.calls[place.call]; }

  // The first call of that id with no result, or else the last.
  std::optional<Place> place_by_id(const Message& result) {
    const auto found = by_id_.find(result.call_id);
    if (result.call_id.empty() || found == by_id_.end()) {
      return std::nullopt;
    }
    std::deque<Place>& same = found->second;
    while (same.size() > 1 && result_at(same.front())) {
      same.pop_front();
    }
    return same.front();
  }

  const std::string& label_of(Place place) {
    const auto [label, is_new] = labels_.try_emplace({place.entry, place.call});
    if (is_new) {
      const Call& call = call_at(place);
      for (const std::string& text : {call.name, call.name + ' ' + call.arguments.dump()}) {
        label->second = text.size() <= kMaxLabelBytes ? text : label->second;
      }
    }
    return label->second;
  }

  std::vector<Entry> entries_;
  std::map<std::string, std::deque<Place>> by_id_;
  std::map<std::pair<std::size_t, std::size_t>, std::string> labels_;
  std::deque<Place> latest_;   // The calls that a result with no id may answer.
  std::size_t open_from_ = 0;  // The first entry that still takes results.
  bool follows_calls_ = false;
};

void add_label(Message& result, std::string_view label) {
  result.content =
      fmt::format("Result of {}:\n{}", label.empty() ? "a tool" : label, result.content);
}

void make_users(Message& result, std::string_view label) {
  add_label(result, label);
  result.role = Role::user;
  result.name.clear();
  result.call_id.clear();
}

// Gemma's template finds the name of a result's tool by the id.
void make_ids_distinct(std::vector<Call>& calls, std::size_t message) {
  std::set<std::string> ids;
  for (std::size_t index = 0; index < calls.size(); ++index) {
    if (calls[index].id.empty() || !ids.insert(calls[index].id).second) {
      calls[index].id = fmt::format("call_{}_{}", message, index);
    }
  }
}

// Gives the results that follow a message. One that is missing must not shift those after it.
Messages results_of(Entry& entry, const Conventions& conventions) {
  Messages results;
  while (!entry.results.empty() && !entry.results.back()) {
    entry.results.pop_back();
  }
  for (std::size_t index = 0; index < entry.results.size(); ++index) {
    Message& result = results.emplace_back();
    result.role = Role::tool;
    result.content = kNoResult;
    result = std::move(entry.results[index]).value_or(result);
    result.call_id = entry.message.calls[index].id;
    if (!conventions.takes_results) {
      make_users(result, entry.message.calls[index].name);
    }
  }
  return results;
}

}  // namespace

Messages pair_results(Messages messages, const Conventions& conventions) {
  Pairing pairing;
  for (auto next = messages.begin(); next != messages.end();) {
    const auto end = std::find_if(
        next, messages.end(), [](const Message& message) { return message.role != Role::tool; });
    if (next == end) {
      pairing.add(std::move(*next++));
    } else {
      pairing.add_results({next, end});
      next = end;
    }
  }

  Messages paired;
  // Where a lone result would open the conversation, or be taken for a missing one.
  bool misplaces_result = true;
  for (Entry& entry : pairing.take()) {
    Message& message = entry.message;
    if (message.role == Role::tool && (misplaces_result || !conventions.takes_lone_results)) {
      make_users(message, entry.label.empty() ? message.name : entry.label);
    } else if (!entry.label.empty()) {
      add_label(message, entry.label);
    }
    make_ids_distinct(message.calls, paired.size());
    Messages results = results_of(entry, conventions);
    if (message.role != Role::system) {
      misplaces_result = results.size() < message.calls.size();
    }
    paired.push_back(std::move(message));
    std::ranges::move(results, std::back_inserter(paired));
  }
  return paired;
}

}  // namespace moerun::chat
