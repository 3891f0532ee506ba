#include <algorithm>
#include <cstdlib>

#include "base/fail.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "runner/model_text.h"
#include "server/server.h"

namespace moerun::cli {
namespace {

using server::ServedModel;

// More sequences add little to a CPU's total rate, and each may hold a large recurrent state.
constexpr int kParallelOnGpu = 32;
constexpr int kParallelOnCpu = 16;

std::shared_ptr<ServedModel> describe(const Setup& setup, const ChatOptions& options) {
  auto model = std::make_shared<ServedModel>(ModelText(setup, options.chat_template));
  if (!model->chat) {
    tell(fmt::format("warning: only /v1/completions will generate, since {}", model->why_no_chat));
  }
  model->name = setup.model.name;
  model->is_synthetic = options.model.synthetic.has_value();
  model->vocab_size = setup.model.vocab_size;
  model->bos_token = named_token(setup.folder, "bos_token");
  model->eos_token = named_token(setup.folder, "eos_token");
  model->defaults = static_cast<const ConversationOptions&>(options);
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
  return {setup.load_engine(capacity, model->parallel), model};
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
