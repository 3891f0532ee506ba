#include "server/metrics.h"

#include <fmt/core.h>

namespace moerun::server {
namespace {

std::string heading(std::string_view name, std::string_view help, std::string_view type) {
  return fmt::format("# HELP moerun_{0} {1}\n# TYPE moerun_{0} {2}\n", name, help, type);
}

}  // namespace

void Histogram::add(std::optional<double> time) {
  if (!time) {
    return;
  }
  ++count_;
  sum_ += *time;
  for (std::size_t index = 0; index < kBounds.size(); ++index) {
    counts_.at(index) += *time <= kBounds.at(index) ? 1 : 0;
  }
}

std::string Histogram::text(std::string_view name, std::string_view help) const {
  std::string lines = heading(name, help, "histogram");
  for (std::size_t index = 0; index < kBounds.size(); ++index) {
    lines += fmt::format("moerun_{}_bucket{{le=\"{}\"}} {}\n", name, kBounds.at(index),
                         counts_.at(index));
  }
  lines += fmt::format("moerun_{}_bucket{{le=\"+Inf\"}} {}\n", name, count_);
  return lines + fmt::format("moerun_{0}_sum {1}\nmoerun_{0}_count {2}\n", name, sum_, count_);
}

std::string Metrics::text(const EngineStatistics& engine, int open_requests, int pages,
                          const MemoryBudget& budget) const {
  std::string lines;
  const auto add = [&](std::string_view name, auto value, std::string_view help) {
    lines += heading(name, help, name.ends_with("_total") ? "counter" : "gauge");
    lines += fmt::format("moerun_{} {}\n", name, value);
  };
  add("requests_open", open_requests, "Requests for text that are not yet answered");
  add("request_memory_bytes", budget.bytes(), "The budget for the memory that requests cause");
  add("request_memory_used_bytes", budget.used(), "What requests have reserved of that");
  add("sequences_running", engine.running, "Sequences that share the steps");
  add("sequences_waiting", engine.waiting, "Sequences that wait for a turn");
  add("cache_pages", pages, "Pages in the cache");
  add("cache_pages_used", engine.pages_used, "Pages that running sequences hold");
  add("cache_pages_reusable", engine.pages_cached, "Pages kept only for their prefixes");
  add("prefilled_tokens_total", engine.prefilled_tokens, "Prompt tokens computed");
  add("cached_tokens_total", engine.reused_tokens, "Prompt tokens taken from the cache");
  add("generated_tokens_total", engine.generated_tokens, "Tokens generated");
  add("draft_tokens_total", engine.drafts, "Draft tokens checked");
  add("kept_draft_tokens_total", engine.kept_drafts, "Draft tokens that were right");
  add("preemptions_total", engine.preemptions, "Sequences put back to wait for pages or a turn");
  lines += heading("responses_total", "HTTP responses", "counter");
  for (const auto& [status, count] : responses) {
    lines += fmt::format("moerun_responses_total{{status=\"{}\"}} {}\n", status, count);
  }
  lines += queue_times.text("queue_seconds", "From a request's being read to its first turn");
  lines += first_token_times.text("time_to_first_token_seconds",
                                  "From a request's header to its first token");
  return lines + times_per_token.text("time_per_output_token_seconds",
                                      "A request's mean time from one token to the next");
}

}  // namespace moerun::server
