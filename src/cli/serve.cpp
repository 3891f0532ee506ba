#include <cstdlib>

#include "base/fail.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/meter.h"
#include "server/server.h"

namespace moerun::cli {
namespace {

using server::ServedModel;

ServedModel load(const ServeOptions& options) {
  Runner runner(options.model, options.chat_template, tell);
  if (!runner.text().chat) {
    tell(fmt::format("warning: only /v1/completions will generate, since {}",
                     runner.text().why_no_chat));
  }
  const bool is_on_gpu = is_gpu(runner.setup().device.kind);
  load_with_meter(runner, serving_demand(options.parallel.value_or(is_on_gpu ? kParallelOnGpu
                                                                             : kParallelOnCpu)));
  return {std::move(runner), static_cast<const ConversationOptions&>(options), options.alias};
}

// The variable counts only without the flags. If it is set but empty, a secret has probably failed
// to arrive, and the server must not start open to all.
std::vector<std::string> read_keys(const ServeOptions& options) {
  std::vector<std::string> keys;
  if (options.api_key_file) {
    keys = server::parse_keys(read_file(*options.api_key_file), *options.api_key_file);
  }
  if (options.api_key) {
    keys.push_back(*options.api_key);
  }
  const char* const variable = std::getenv("MOERUN_API_KEY");
  if (keys.empty() && variable != nullptr) {
    keys.push_back(server::parse_key(variable, "MOERUN_API_KEY"));
  }
  return keys;
}

server::ServerOptions server_options(const ServeOptions& options) {
  server::ServerOptions chosen{.host = options.host,
                               .port = options.port,
                               .keys = read_keys(options),
                               .origins = options.origins,
                               .queue = options.queue};
  if (options.log != "off") {
    chosen.log = options.log == "json" ? server::LogFormat::json : server::LogFormat::text;
  }
  chosen.limits.memory_bytes = static_cast<std::size_t>(options.request_memory_mib) << 20;
  chosen.limits.drain = std::chrono::ceil<server::HttpLimits::Duration>(
      std::chrono::duration<double>(options.drain_seconds));
  return chosen;
}

}  // namespace

int serve(const ServeOptions& options) {
  const server::ServerOptions chosen = server_options(options);
  server::Server server(chosen);
  print(fmt::format("listening on {}\n", server.url()));
  if (!server.is_on_loopback() && chosen.keys.empty()) {
    tell("warning: without --api-key, anyone who can reach this address can use the model");
  }
  const auto on_ready = [](const ServedModel& model) {
    tell(fmt::format("ready: a context of {} tokens, {} at once", model.runner.context(),
                     count_text(model.runner.parallel(), "sequence")));
  };
  server.run([&] { return load(options); }, on_ready);
  // A load or a step cannot be interrupted, and nothing is left to save.
  std::_Exit(0);
}

}  // namespace moerun::cli
