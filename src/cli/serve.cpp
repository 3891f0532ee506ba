#include <algorithm>
#include <cstdlib>

#include "base/fail.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "engine/generation_config.h"
#include "runner/setup.h"
#include "server/server.h"

namespace moerun::cli {
namespace {

using server::ServedModel;

// More sequences add little to a CPU's total rate, and each may hold a large recurrent state.
constexpr int kParallelOnGpu = 32;
constexpr int kParallelOnCpu = 16;

// A model with no template still serves completions.
void load_chat_format(ServedModel& model, const Setup& setup, const ChatOptions& options) {
  try {
    model.chat = ChatFormat::load(setup.folder, model.tokenizer, options.chat_template);
  } catch (const Error& error) {
    if (options.chat_template) {
      throw;
    }
    tell(fmt::format("warning: only /v1/completions will generate, since {}", error.what()));
  }
}

std::shared_ptr<ServedModel> describe(const Setup& setup, const ChatOptions& options) {
  const bool is_synthetic = options.model.synthetic.has_value();
  auto model = std::make_shared<ServedModel>(is_synthetic ? Tokenizer::of_bytes()
                                                          : Tokenizer::load(setup.folder));
  model->name = setup.model.name;
  model->is_synthetic = is_synthetic;
  model->vocab_size = setup.model.vocab_size;
  model->bos_token = named_token(setup.folder, "bos_token");
  model->eos_token = named_token(setup.folder, "eos_token");
  load_chat_format(*model, setup, options);
  GenerationConfig config;
  if (!is_synthetic) {
    config = read_generation_config(
        setup.folder, [&](std::string_view text) { return model->tokenizer.find(text); });
  }
  model->stop_tokens = config.stop_tokens;
  server::Defaults& defaults = model->defaults;
  defaults.sampling = options.sampling.applied_to(config.sampling);
  defaults.has_seed = options.sampling.seed.has_value();
  defaults.max_tokens = options.max_tokens;
  defaults.stops = options.stops;
  defaults.system = options.system;
  defaults.think = options.think;
  return model;
}

server::LoadedModel load(const ServeOptions& options) {
  const Setup setup(options.model, tell);
  const std::shared_ptr<ServedModel> model = describe(setup, options);
  const int parallel =
      options.parallel.value_or(is_gpu(setup.device.kind) ? kParallelOnGpu : kParallelOnCpu);
  const Capacity capacity = setup.plan(serving_demand(parallel));
  model->parallel = std::min(parallel, capacity.slots);
  model->context = capacity.context;
  model->pages = capacity.pages;
  if (!setup.device.why_no_gpu.empty()) {
    tell(fmt::format("using the CPU: {}", setup.device.why_no_gpu));
  }
  server::LoadedModel loaded;
  loaded.model = model;
  loaded.backend = setup.load(capacity);
  loaded.engine = std::make_unique<Engine>(*loaded.backend, setup.device.kind, capacity,
                                           setup.model, model->parallel);
  return loaded;
}

}  // namespace

int serve(const ServeOptions& options) {
  server::Server server({options.host, options.port, options.api_key, options.queue});
  print(fmt::format("listening on {}\n", server.url()));
  if (!server.is_on_loopback() && !options.api_key) {
    tell("warning: without --api-key, anyone who can reach this address can use the model");
  }
  const auto on_ready = [](const ServedModel& model) {
    tell(fmt::format("ready: a context of {} tokens, {} at once", model.context,
                     count_text(model.parallel, "sequence")));
  };
  server.run([&] { return load(options); }, on_ready);
  // A load or a step cannot be interrupted, and nothing is left to save.
  std::_Exit(0);
}

}  // namespace moerun::cli
