// moerun._core: the runner, with the GIL released. The package's Python code is its only caller,
// and passes text as bytes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <atomic>
#include <chrono>
#include <nlohmann/json.hpp>

#include "base/interruption.h"
#include "base/size_text.h"
#include "runner/runner.h"

namespace nb = nanobind;

namespace moerun::python {
namespace {

using Tokens = std::vector<TokenId>;
using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;

std::string from_bytes(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

// Paths and tokens need not be UTF-8.
nb::str lenient_text(const std::string& text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
  if (decoded == nullptr) {
    throw nb::python_error();
  }
  return nb::steal<nb::str>(decoded);
}

// Runs `work` without the GIL. What a signal handler raises meanwhile, as for Ctrl-C, ends it.
template <class Work>
auto released(const Work& work) {
  using Clock = std::chrono::steady_clock;
  const InterruptionScope scope([next = Clock::now()]() mutable {
    if (Clock::now() < next) {
      return false;
    }
    // Taking the GIL from a busy thread takes 5 ms.
    next = Clock::now() + std::chrono::milliseconds(100);
    const nb::gil_scoped_acquire gil;
    return PyErr_CheckSignals() != 0;
  });
  try {
    const nb::gil_scoped_release no_gil;
    return work();
  } catch (const Interrupted&) {
    throw nb::python_error();
  }
}

void raise_in_python(const std::exception_ptr& thrown, void* error_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BadArgument& error) {
    PyErr_SetObject(PyExc_ValueError, lenient_text(error.what()).ptr());
  } catch (const Error& error) {
    PyErr_SetObject(static_cast<PyObject*>(error_type), lenient_text(error.what()).ptr());
  }
}

// One thread at a time advances it, and any may cancel it.
class Stream {
 public:
  Stream(const Runner& runner, const ChatPrompt& prompt, const ReplyOptions& options)
      : reply_(runner.reply(prompt, options)) {}

  nb::tuple advance() {
    constexpr std::array kKinds{"reasoning", "content", "tool_call"};
    constexpr std::array kEndings{"", "stop", "stop", "stop", "max_tokens", "context", "cancelled"};
    const std::vector<ReplyEvent> events =
        released([&] { return is_cancelled_ ? reply_.cancel() : reply_.advance(); });
    const ReplyStatus& status = reply_.status();
    nb::list pieces;
    for (const ReplyEvent& event : events) {
      pieces.append(
          nb::make_tuple(kKinds.at(static_cast<int>(event.kind)), event.text, event.name));
    }
    return nb::make_tuple(pieces, kEndings.at(static_cast<int>(status.ending)),
                          status.prompt_tokens, status.cached_tokens, status.tokens, status.drafts,
                          status.kept_drafts);
  }

  // The next `advance` ends the reply.
  void cancel() { is_cancelled_ = true; }

 private:
  ReplyStream reply_;
  std::atomic<bool> is_cancelled_ = false;
};

void open(Runner* runner, const nb::bytes& model, const std::string& device,
          const std::optional<std::string>& quantize, std::optional<int> context, int threads,
          int parallel, const std::optional<nb::bytes>& chat_template,
          const std::optional<std::string>& gpu_memory, const std::string& cache_type,
          const std::string& draft) {
  ModelOptions options;
  options.model = from_bytes(model);
  options.device = device;
  options.context = context;
  options.threads = threads;
  if (quantize) {
    options.quantize = blaming_caller([&] { return parse_quantization(*quantize); });
  }
  if (gpu_memory) {
    options.gpu_memory = blaming_caller([&] { return parse_size(*gpu_memory, "gpu_memory"); });
  }
  options.cache_type = parse_cache_type(cache_type);
  options.draft = parse_draft_mode(draft);
  const auto file = chat_template ? std::optional(from_bytes(*chat_template)) : std::nullopt;
  new (runner) Runner(released([&] { return Runner::open(options, file, parallel); }));
}

Stream* reply(const Runner& runner, const ChatPrompt& prompt,
              const std::map<std::string, float>& parameters, std::optional<int> top_k,
              std::optional<std::uint64_t> seed, std::optional<int> max_tokens,
              const std::vector<std::string>& stops) {
  ReplyOptions options{{{}, top_k, seed}, max_tokens, stops};
  for (int index = 0; index < std::ssize(kSamplingParameters); ++index) {
    const auto found = parameters.find(std::string(kSamplingParameters.at(index).name));
    if (found != parameters.end()) {
      options.sampling.parameters[index] = found->second;
    }
  }
  return released([&] { return new Stream(runner, prompt, options); });
}

void define_prompts(nb::class_<Runner>& runners) {
  runners
      .def("tokenize",
           [](const Runner& runner, const nb::bytes& bytes, bool add_special) {
             const std::string text = from_bytes(bytes);
             return released([&] { return runner.tokenize(text, add_special); });
           })
      .def("detokenize",
           [](const Runner& runner, const Tokens& tokens) {
             return lenient_text(runner.detokenize(tokens));
           })
      .def("token_prompt",
           [](const Runner& runner, const Tokens& tokens) {
             runner.check_prompt(tokens);
             ChatPrompt prompt;
             prompt.tokens = tokens;
             return prompt;
           })
      .def(
          "chat_prompt",
          [](const Runner& runner, const nb::bytes& bytes,
             const std::optional<std::string>& schema) {
            const std::string text = from_bytes(bytes);
            return released([&] { return runner.library_prompt(text, schema); });
          },
          nb::arg(), nb::arg().none())
      .def("constrain", [](const Runner& runner, ChatPrompt& prompt, const std::string& schema) {
        released([&] { runner.constrain_answer(prompt, schema, "schema"); });
      });
}

// The arrays have the shapes that Runner::score asks for.
void score(const Runner& runner, const ChatPrompt& prompt, const std::optional<Floats>& logprobs,
           const std::optional<Floats>& logits) {
  released([&] {
    runner.score(prompt.tokens, logprobs ? logprobs->data() : nullptr,
                 logits ? logits->data() : nullptr);
  });
}

void define(nb::module_& module) {
  module.attr("version") = MOERUN_VERSION;
  PyObject* error_type = PyErr_NewExceptionWithDoc(
      "moerun.Error", "A fault of the checkpoint, a download, the memory or the device.",
      PyExc_RuntimeError, nullptr);
  module.attr("Error") = nb::handle(error_type);
  nb::register_exception_translator(raise_in_python, error_type);

  const nb::class_<ChatPrompt> prompts(module, "Prompt");
  nb::class_<Stream>(module, "Stream")
      .def("advance", &Stream::advance)
      .def("cancel", &Stream::cancel);

  nb::class_<Runner> runners(module, "Runner");
  runners.def("__init__", open)
      .def("info",
           [](const Runner& runner) {
             const Setup& setup = runner.setup();
             return nb::make_tuple(
                 lenient_text(setup.model.name), device_text(setup.device, setup.policy.tier),
                 setup.device.why_no_gpu, runner.context(), setup.model.vocab_size);
           })
      .def("reply", reply)
      .def("score", score);
  define_prompts(runners);
}

}  // namespace
}  // namespace moerun::python

NB_MODULE(_core, module) {
  moerun::python::define(module);
}
