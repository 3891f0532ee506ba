#include "server/job.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/interruption.h"

namespace moerun::server {
namespace {

// The engine's and the reader's own for a choice, with its stop tokens.
constexpr std::size_t kChoiceBytes = 1 << 10;

// For the first of an answer, and for each further request to the budget.
constexpr std::size_t kAnswerStepBytes = 16 << 10;

// The engine's scores of one token.
constexpr std::size_t scored_bytes(std::size_t rivals) {
  return 64 + 16 * rivals;
}

// What the engine and the reader hold of a generation, whatever its answer.
std::size_t memory_of(const Generation& generation, std::size_t parallel) {
  const ReplyOptions& options = generation.options;
  std::size_t bytes = 0;
  std::size_t longest = 0;
  for (const ChatPrompt& prompt : generation.prompts) {
    const std::size_t numbers = prompt.tokens.size() + prompt.message_ends.size();
    bytes +=
        options.copies * (kChoiceBytes + options.cache_scope.size() +
                          sizeof(TokenBias) * options.biases.size() + 2 * sizeof(int) * numbers);
    bytes += prompt.reply.tools ? memory_to_keep(*prompt.reply.tools) : 0;
    longest = std::max(longest, prompt.tokens.size());
  }
  std::size_t while_running = 0;
  for (const std::string& stop : options.stops) {
    // NOLINTNEXTLINE(bugprone-sizeof-container): the string's own bytes count too.
    while_running += sizeof stop + stop.size();
  }
  if (options.prompt_logprobs) {
    while_running += longest * scored_bytes(options.top_logprobs.value_or(0));
  }
  const std::size_t running = std::min(generation.prompts.size() * options.copies, parallel);
  return bytes + (running + 1) * while_running;
}

}  // namespace

Job::Job(const ApiRequest& request, Generation generation)
    : fixed_bytes_(memory_of(generation, request.model.runner.parallel())),
      is_slow_(generation.options.top_logprobs ||
               generation.prompts.size() * generation.options.copies > 1),
      reply_(std::move(generation.reply)),
      refusal_(std::move(generation.refusal)) {
  const std::size_t bytes = fixed_bytes_ + reply_->held_bytes() + kAnswerStepBytes;
  check_interruption();
  // What reading the request took is free again.
  reserve(request.memory, bytes);
  memory_ = request.memory.split_off(bytes);
  if (!refusal_) {
    stream_.emplace(request.model.runner.reply(generation.prompts, generation.options));
  }
}

Job::Output Job::write(bool pings, std::optional<ApiError> failure) {
  Output output{.bytes = {}, .error = refusal_ ? refusal_ : std::move(failure)};
  try {
    if (!std::exchange(has_begun_, true)) {
      reply_->usage = stream_ ? stream_->status() : ReplyStatus();
      reply_->begin();
    }
    if (stream_) {
      stream_->read([this](const Delta& delta) { take(delta); });
    }
    if (stream_ && stream_->has_ended()) {
      reply_->end();
      output.error.reset();
      output.is_last = true;
    } else if (pings) {
      reply_->ping();
    }
  } catch (const ApiError& error) {
    output.error = error;
  } catch (const std::exception& error) {
    output.error = ApiError(500, error.what());
  }
  if (output.error) {
    reply_->fail(*output.error);
    output.is_last = true;
  }
  output.bytes = reply_->take_output();
  output.status = stream_ ? stream_->status() : ReplyStatus();
  return output;
}

void Job::take(const Delta& delta) {
  reply_->usage = stream_->status();
  reply_->add(delta);
  if (const std::size_t bytes = fixed_bytes_ + reply_->held_bytes(); bytes > memory_.bytes()) {
    reserve(memory_, bytes + kAnswerStepBytes, Claim::answer);
  }
}

}  // namespace moerun::server
