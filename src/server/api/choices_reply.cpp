#include "server/api/choices_reply.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace moerun::server {
namespace {

constexpr int kMaxCopies = 16;

// The most that a choice or the envelope takes, besides texts and scores.
constexpr std::size_t kFrameBytes = 512;

}  // namespace

int read_copies(const Field& body) {
  return body["n"] ? body["n"].integer(1, kMaxCopies) : 1;
}

ChoicesReply::ChoicesReply(const ApiRequest& request, const Names& names, int choices)
    : Reply(Dialect::openai, request.body["stream"].flag_or(false)),
      model_(request.model),
      choices_(choices),
      includes_usage_(request.body["stream_options"]["include_usage"].flag_or(false)),
      opening_(open_object({{"id", new_id(names.id_prefix)},
                            {"object", streams() ? names.chunk : names.whole},
                            {"created", unix_time()},
                            {"model", model_.name()}}) +
               R"("choices":[)"),
      answer_bytes_(opening_.size() + (choices + 1) * kFrameBytes) {}

void ChoicesReply::end() {
  Json counts = {{"prompt_tokens", usage.prompt_tokens},
                 {"completion_tokens", usage.tokens},
                 {"total_tokens", usage.prompt_tokens + usage.tokens},
                 {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
  if (usage.drafts > 0) {
    counts["completion_tokens_details"] = with_drafts({});
  }
  const std::string closing = fmt::format(R"(],"usage":{}}})", json_text(counts));
  if (streams()) {
    if (includes_usage_) {
      send_event("", {opening_, closing});
    }
    send_event("", {"[DONE]"});
    return;
  }
  std::string whole;
  whole.reserve(answer_bytes_);
  whole += opening_;
  for (int index = 0; index < choices_; ++index) {
    whole += index == 0 ? "" : ",";
    write_choice(index, whole);
  }
  whole += closing;
  send_whole(std::move(whole));
}

void ChoicesReply::send_choice(std::string_view choice) {
  send_event("", {opening_, choice, "]}"});
}

void ChoicesReply::add_to_list(std::string& elements, const Json& value) {
  const std::size_t before = elements.size();
  elements += elements.empty() ? "" : ",";
  elements += json_text(value);
  answer_bytes_ += elements.size() - before;
}

Json ChoicesReply::finish_reason(Ending ending) {
  if (ending == Ending::none) {
    return nullptr;
  }
  if (ending == Ending::tool_calls) {
    return "tool_calls";
  }
  return is_cut(ending) ? "length" : "stop";
}

}  // namespace moerun::server
