#include "server/reading.h"

#include <nlohmann/json.hpp>

#include "base/interruption.h"
#include "server/request_body.h"

namespace moerun::server {
namespace {

// A smaller body is read within milliseconds.
constexpr std::size_t kLargeBodyBytes = 128 << 10;

}  // namespace

Reading::Reading(const Route& route, Dialect dialect, std::size_t key, HttpBody body)
    : route_(route),
      dialect_(dialect),
      key_(key),
      lane_(body.bytes.size() < kLargeBodyBytes ? Lane::small_requests : Lane::large_requests),
      body_(std::move(body)) {}

std::optional<HttpBody> Reading::take_body() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(body_, std::nullopt);
}

void Reading::abandon() {
  is_abandoned_ = true;
  take_body();
}

Reading::Result Reading::read_body(const ServedModel& model, HttpBody body) {
  memory_ = std::move(body.memory);
  memory_.budget().trim_heaps();
  const std::size_t parsed_bytes = memory_to_parse(body.bytes);
  reserve(memory_, memory_.bytes() + parsed_bytes);
  const Json json = parse_request(std::move(body.bytes));
  memory_.resize(parsed_bytes);
  const ApiRequest request{model, Field(json), key_, memory_};
  refuse_fields(request.body, route_.api);
  if (route_.generate == nullptr) {
    return {.response = json_response(200, json_text(route_.query(request)))};
  }
  Generation generation = route_.generate(request);
  if (!generation.refusal &&
      model.runner.must_compile(generation.prompts.front(), generation.options)) {
    generation_ = std::move(generation);
    lane_ = Lane::grammars;
    return {.goes_on = true};
  }
  return {.job = std::make_shared<Job>(request, std::move(generation))};
}

Reading::Result Reading::read(const ServedModel& model) {
  std::optional<HttpBody> body = take_body();
  if (!body && !generation_) {
    return {};
  }
  const InterruptionScope scope([this] { return is_abandoned_.load(); });
  Result result;
  try {
    if (body) {
      result = read_body(model, std::move(*body));
    } else if (std::optional<Generation> waiting = std::exchange(generation_, std::nullopt)) {
      const Json nothing;
      result.job = std::make_shared<Job>(ApiRequest{model, Field(nothing), key_, memory_},
                                         std::move(*waiting));
    }
  } catch (const std::exception&) {
    result.response = error_response(current_api_error(), dialect_);
  }
  if (result.goes_on) {
    return result;
  }
  memory_.resize(result.response.body.capacity());
  memory_.budget().trim_heaps();
  return result;
}

}  // namespace moerun::server
