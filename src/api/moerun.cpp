#include "api/moerun.h"

#include <cxxabi.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <new>
#include <nlohmann/json.hpp>

#include "api/options.h"
#include "base/interruption.h"
#include "runner/runner.h"

using namespace moerun;

struct moerun_model {
  explicit moerun_model(Runner loaded) : runner(std::move(loaded)) {}

  // An interruption for a call that begins now.
  [[nodiscard]] InterruptionScope until_cancelled() const {
    return InterruptionScope([this, before = cancels.load()] { return cancels != before; });
  }

  const Runner runner;
  const Setup& setup = runner.setup();
  const std::string device = device_text(setup.device, setup.policy.tier);
  const moerun_info info{.name = setup.model.name.c_str(),
                         .device = device.c_str(),
                         .why_no_gpu = setup.device.why_no_gpu.c_str(),
                         .context = runner.context(),
                         .vocab_size = setup.model.vocab_size};
  std::atomic<unsigned> cancels = 0;
};

namespace {

// Of a fixed size, so that it can report a lack of memory.
thread_local std::array<char, 4096> last_error{};

moerun_status report(moerun_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

// The boundary: what `work` throws becomes a status and a message.
template <class Work>
moerun_status guarded(const Work& work) {
  try {
    work();
    return MOERUN_OK;
  } catch (const Interrupted& interruption) {
    return report(MOERUN_CANCELLED, interruption.what());
  } catch (const BadArgument& error) {
    return report(MOERUN_BAD_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return report(MOERUN_FAILED, "out of memory");
  } catch (const std::exception& error) {
    return report(MOERUN_FAILED, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // The thread is exiting, and glibc aborts if that is stopped.
  } catch (...) {
    return report(MOERUN_FAILED, "a callback threw an exception");
  }
}

template <class Pointer>
Pointer required(Pointer pointer, const char* name) {
  if (pointer == nullptr) {
    throw BadArgument(fmt::format("{} is NULL", name));
  }
  return pointer;
}

template <class Item>
std::span<Item> span_of(Item* items, std::size_t count, const char* name) {
  return {count == 0 ? items : required(items, name), count};
}

ChatPrompt prompt_of(const Runner& runner, moerun_prompt_kind kind, const char* text,
                     const std::optional<std::string>& schema) {
  const auto constrained = [&](ChatPrompt prompt) {
    if (schema) {
      runner.constrain_answer(prompt, *schema, "schema");
    }
    return prompt;
  };
  switch (kind) {
    case MOERUN_PROMPT_MESSAGE: {
      Json request;
      request["messages"][0] = {{"role", "user"}, {"content", text}};
      return constrained(runner.chat_prompt(std::move(request)));
    }
    case MOERUN_PROMPT_CHAT:
      return runner.library_prompt(text, schema);
    case MOERUN_PROMPT_RAW:
      return constrained(runner.raw_prompt(text));
  }
  throw BadArgument(fmt::format("{} is not a kind of prompt", static_cast<int>(kind)));
}

moerun_event_kind kind_of(const ReplyEvent& piece) {
  if (piece.kind == ReplyEvent::Kind::tool_call) {
    return MOERUN_EVENT_TOOL_CALL;
  }
  return piece.kind == ReplyEvent::Kind::content ? MOERUN_EVENT_CONTENT : MOERUN_EVENT_REASONING;
}

moerun_finish finish_of(Ending ending) {
  if (!is_cut(ending)) {
    return MOERUN_FINISH_STOP;
  }
  return ending == Ending::max_tokens ? MOERUN_FINISH_MAX_TOKENS : MOERUN_FINISH_CONTEXT;
}

moerun_event event_of(moerun_event_kind kind, const ReplyEvent& piece, const ReplyStatus& status) {
  return {.kind = kind,
          .finish = kind == MOERUN_EVENT_END ? finish_of(status.ending) : MOERUN_FINISH_NONE,
          .text = piece.text.c_str(),
          .length = piece.text.size(),
          .tool = piece.name.c_str(),
          .prompt_tokens = static_cast<int32_t>(status.prompt_tokens),
          .cached_tokens = static_cast<int32_t>(status.cached_tokens),
          .reply_tokens = static_cast<int32_t>(status.tokens),
          .draft_tokens = static_cast<int32_t>(status.drafts),
          .kept_draft_tokens = static_cast<int32_t>(status.kept_drafts)};
}

void deliver(ReplyStream& reply, moerun_callback callback, void* user) {
  while (!reply.has_ended()) {
    check_interruption();
    for (const ReplyEvent& piece : reply.advance()) {
      const moerun_event event = event_of(kind_of(piece), piece, reply.status());
      if (callback(&event, user) != 0) {
        throw Interrupted();
      }
      check_interruption();
    }
  }
  const ReplyEvent nothing;
  const moerun_event end = event_of(MOERUN_EVENT_END, nothing, reply.status());
  callback(&end, user);  // Nothing is left to cancel.
}

}  // namespace

const char* moerun_version() {
  return MOERUN_VERSION;
}

const char* moerun_last_error() {
  return last_error.data();
}

moerun_status moerun_load(const char* path_or_id, const moerun_load_options* options,
                          moerun_model** model) {
  return guarded([&] {
    *required(model, "model") = nullptr;
    const moerun_load_options chosen = api::completed(options);
    const InterruptionScope scope(
        [&] { return chosen.is_cancelled != nullptr && chosen.is_cancelled(chosen.user) != 0; });
    *model = new moerun_model(Runner::open(
        api::model_options(required(path_or_id, "path_or_id"), chosen),
        api::optional_text(chosen.chat_template), chosen.parallel == 0 ? 1 : chosen.parallel));
  });
}

void moerun_free(moerun_model* model) {
  delete model;
}

const moerun_info* moerun_model_info(const moerun_model* model) {
  return model == nullptr ? nullptr : &model->info;
}

moerun_status moerun_tokenize(const moerun_model* model, const char* text, int add_special,
                              int32_t* tokens, size_t capacity, size_t* count) {
  return guarded([&] {
    const std::span room = span_of(tokens, capacity, "tokens");
    const std::vector<TokenId> all =
        required(model, "model")->runner.tokenize(required(text, "text"), add_special != 0);
    *required(count, "count") = all.size();
    std::copy_n(all.begin(), std::min(all.size(), room.size()), room.begin());
  });
}

moerun_status moerun_detokenize(const moerun_model* model, const int32_t* tokens, size_t count,
                                char* text, size_t capacity, size_t* length) {
  return guarded([&] {
    const std::span room = span_of(text, capacity, "text");
    const std::string all =
        required(model, "model")->runner.detokenize(span_of(tokens, count, "tokens"));
    *required(length, "length") = all.size();
    if (!room.empty()) {
      room[all.copy(room.data(), room.size() - 1)] = '\0';
    }
  });
}

moerun_status moerun_default_options(const moerun_model* model, moerun_generate_options* options) {
  return guarded([&] {
    api::write_defaults(*required(options, "options"),
                        required(model, "model")->runner.default_sampling());
  });
}

moerun_status moerun_generate(moerun_model* model, moerun_prompt_kind kind, const char* prompt,
                              const moerun_generate_options* options, moerun_callback callback,
                              void* user) {
  return guarded([&] {
    const InterruptionScope scope = required(model, "model")->until_cancelled();
    const Runner& runner = model->runner;
    const moerun_generate_options chosen = api::completed(options, runner.default_sampling());
    ReplyStream reply = runner.reply(
        prompt_of(runner, kind, required(prompt, "prompt"), api::optional_text(chosen.schema)),
        api::reply_options(chosen));
    deliver(reply, required(callback, "callback"), user);
  });
}

moerun_status moerun_score(moerun_model* model, const int32_t* tokens, size_t count,
                           float* logprobs, float* logits) {
  return guarded([&] {
    const InterruptionScope scope = required(model, "model")->until_cancelled();
    model->runner.score(span_of(tokens, count, "tokens"), logprobs, logits);
  });
}

void moerun_cancel(moerun_model* model) {
  if (model != nullptr) {
    ++model->cancels;
  }
}
