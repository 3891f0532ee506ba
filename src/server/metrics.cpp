#include "server/metrics.h"

#include <fmt/core.h>

namespace moerun::server {
namespace {

std::string heading(std::string_view name, std::string_view help) {
  return fmt::format("# HELP moerun_{0} {1}\n# TYPE moerun_{0} {2}\n", name, help,
                     name.ends_with("_total") ? "counter" : "gauge");
}

}  // namespace

std::string Metrics::text(int open_requests, int pages) const {
  std::string lines;
  const auto add = [&](std::string_view name, std::int64_t value, std::string_view help) {
    lines += fmt::format("{}moerun_{} {}\n", heading(name, help), name, value);
  };
  add("requests_open", open_requests, "Requests for text that are not yet answered");
  add("sequences_running", engine.running, "Sequences that share the steps");
  add("sequences_waiting", engine.waiting, "Sequences that wait for a turn");
  add("cache_pages", pages, "Pages in the cache");
  add("cache_pages_used", engine.pages_used, "Pages that running sequences hold");
  add("cache_pages_reusable", engine.pages_cached, "Pages kept only for their prefixes");
  add("prefilled_tokens_total", engine.prefilled_tokens, "Prompt tokens computed");
  add("cached_tokens_total", engine.reused_tokens, "Prompt tokens taken from the cache");
  add("generated_tokens_total", engine.generated_tokens, "Tokens generated");
  add("preemptions_total", engine.preemptions, "Sequences put back to wait for pages");
  lines += heading("responses_total", "HTTP responses");
  for (const auto& [status, count] : responses) {
    lines += fmt::format("moerun_responses_total{{status=\"{}\"}} {}\n", status, count);
  }
  return lines;
}

}  // namespace moerun::server
