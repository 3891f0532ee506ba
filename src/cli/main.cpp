// The commands and their own flags, and the exit status.
#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <csignal>
#include <cstdio>
#include <memory>
#include <new>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/fields.h"
#include "cli/flags.h"
#include "cli/llama_flags.h"
#include "cli/timing.h"

namespace moerun::cli {
namespace {

constexpr int kBadInput = 1;
constexpr int kWrongUsage = 2;

constexpr int kMaxPort = 65535;

// Leaves out which flags need or exclude others: an error says so when it matters.
class HelpFormatter : public CLI::Formatter {
  std::string make_option_opts(const CLI::Option* option) const override {
    return " " + option->get_type_name();
  }
};

// Declares the commands. Parsing the line runs the one that it names.
class Program {
 public:
  Program() {
    app_.set_version_flag("--version", "moerun " MOERUN_VERSION);
    app_.require_subcommand(0, 1);
    app_.formatter(std::make_shared<HelpFormatter>());
    app_.get_formatter()->column_width(27);
    app_.footer("Run 'moerun COMMAND --help' for a command's flags.");
    add_generate();
    add_chat();
    add_serve();
    add_pull();
    add_list();
    add_remove();
    add_tokenize();
    add_inspect();
    add_quantize();
    add_trace();
    add_compare();
    add_bench();
    add_tune();
  }

  int run(int argc, const char* const* argv) {
    try {
      std::vector<std::string> words = translated({argv + std::min(argc, 1), argv + argc});
      std::ranges::reverse(words);  // As CLI11 takes them.
      app_.parse(std::move(words));
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kWrongUsage;
    }
    if (app_.get_subcommands().empty()) {
      tell(app_.help());
      return kWrongUsage;
    }
    return status_;
  }

 private:
  // The line without llama.cpp's flags.
  [[nodiscard]] std::vector<std::string> translated(std::vector<std::string> words) const {
    if (words.empty()) {
      return words;
    }
    if (words[0] == "-m" || words[0] == "--model" || words[0] == "-hf") {
      throw WrongUsage("name a command first: generate, chat or serve");
    }
    const std::vector<const CLI::App*> commands =
        app_.get_subcommands([&](const CLI::App* one) { return one->check_name(words[0]); });
    if (commands.empty()) {
      return words;
    }
    const auto find_own = [&](const std::string& word) {
      const CLI::Option* const own =
          word.starts_with('-') ? commands[0]->get_option_no_throw(word) : nullptr;
      if (own == nullptr) {
        return OwnFlag::no;
      }
      return own->get_items_expected_max() == 0 ? OwnFlag::without_value : OwnFlag::with_value;
    };
    std::vector<std::string> line = with_own_flags({words.begin() + 1, words.end()}, find_own);
    line.insert(line.begin(), words[0]);
    return line;
  }

  CLI::App& add_command(const char* name, const char* summary, const char* details) {
    return *app_.add_subcommand(name, summary)->footer(details);
  }

  void add_generate() {
    CLI::App& command = add_command(
        "generate", "Stream one reply to a prompt",
        "Ctrl-C ends the reply. The rates go to standard error.\n\n"
        "  moerun generate ibm-granite/granite-3.1-1b-a400m-instruct --quantize q4m -p 'Hello'");
    GenerateOptions& options = generate_;
    add_value(command, "MODEL", "", kModelHelp, text_into(options.model.model))->required();
    add_value(command, "-p,--prompt", "TEXT", "The user's message (default: standard input)",
              text_into(options.prompt));
    add_value(command, "--file", "FILE", "Put its text before the prompt; may repeat, or be -",
              [&](const std::string& name) { options.files.push_back(name); })
        ->take_all();
    add_value(command, "--schema", "FILE", "Hold the answer to this JSON schema",
              text_into(options.schema_file));
    CLI::Option* raw =
        command.add_flag("--raw", options.raw, "Continue the text, with no template");
    add_device_flags(command, options.model);
    add_reply_flags(command, options);
    raw->excludes("--system", "--think", "--chat-template");
    command.final_callback([this] { status_ = generate(generate_); });
  }

  void add_chat() {
    CLI::App& command = add_command(
        "chat", "Talk to a model in the terminal",
        "Ctrl-C ends a reply, and Ctrl-D the chat. Each line of piped input is a message.\n\n"
        "  moerun chat ibm-granite/granite-3.1-1b-a400m-instruct --quantize q4m");
    command.alias("run");
    add_value(command, "MODEL", "", kModelHelp, text_into(chat_.model.model))->required();
    add_device_flags(command, chat_.model);
    add_reply_flags(command, chat_);
    command.final_callback([this] { status_ = chat(chat_); });
  }

  void add_serve() {
    CLI::App& command = add_command(
        "serve", "Serve the OpenAI and Anthropic APIs, and a chat page",
        "The flags for a reply and its sampling are defaults, which a request may override;\n"
        "but -n also caps what a request may ask.\n\n"
        "  moerun serve ibm-granite/granite-3.1-1b-a400m-instruct --quantize q4m");
    ServeOptions& options = serve_;
    add_value(command, "--host", "ADDRESS", "Where to listen (default: 127.0.0.1)",
              nonempty_into(options.host));
    add_value(command, "--port", "N", "The port; 0 picks a free one (default: 8080)",
              count_into(options.port, 0, kMaxPort));
    add_value(command, "--alias", "NAME", "What to call the model in answers and to a router",
              nonempty_into(options.alias));
    add_value(command, "--parallel", "N", "Sequences that run together (default: 32; CPU: 16)",
              count_into(options.parallel, 1, kMaxSequences));
    add_value(command, "--queue", "N", "Further requests that may wait (default: 256)",
              count_into(options.queue, 0));
    add_access_flags(command, options);
    add_operating_flags(command, options);
    add_model_or_synthetic(command, options.model);
    add_reply_flags(command, options);
    command.final_callback([this] { status_ = serve(serve_); });
  }

  static void add_stored_model(CLI::App& command, PullOptions& options, const char* format_help) {
    add_value(command, "MODEL", "", "A Hugging Face OWNER/NAME[:TAG]", text_into(options.model))
        ->required();
    add_value(command, "--quantize", "FORMAT", format_help,
              [&](const std::string& name) { options.quantize = parse_quantization(name); });
  }

  void add_pull() {
    CLI::App& command =
        add_command("pull", "Download a model, or bring it up to date",
                    "Prints where the model is.\n\n"
                    "  moerun pull ibm-granite/granite-3.1-1b-a400m-instruct --quantize q4m");
    add_stored_model(command, pull_, "Also store the weights that runs with this flag will load");
    command.final_callback([this] { status_ = pull(pull_); });
  }

  void add_list() {
    CLI::App& command =
        add_command("list", "Show the models on this machine",
                    "Those of Hugging Face's cache, Ollama, LM Studio and llama.cpp.\n\n"
                    "  moerun list --json");
    command.alias("ls");
    command.add_flag("--json", list_.json, "Print one JSON object a line");
    command.final_callback([this] { status_ = list(list_); });
  }

  void add_remove() {
    CLI::App& command =
        add_command("remove", "Delete a model from the cache",
                    "With a tag, only that GGUF model goes. A running server is not disturbed.\n\n"
                    "  moerun remove ibm-granite/granite-3.1-1b-a400m-instruct");
    command.alias("rm");
    add_stored_model(command, remove_, "Delete only what pull stored in this format");
    command.add_flag("-y,--yes", remove_.is_confirmed, "Do not ask");
    command.final_callback([this] { status_ = remove(remove_); });
  }

  void add_tokenize() {
    CLI::App& command =
        add_command("tokenize", "Print the token ids of a text, or the prompt of a chat request",
                    "Needs only the model's tokenizer files.\n\n"
                    "  moerun tokenize MODEL --text notes.txt\n"
                    "  moerun tokenize MODEL --request chat.json --render");
    TokenizeOptions& options = tokenize_;
    add_value(command, "MODEL", "", kModelHelp, text_into(options.model))->required();
    CLI::Option* text = add_value(command, "--text", "FILE", "Its exact bytes; no token is added",
                                  text_into(options.text_file));
    CLI::Option* request = add_value(command, "--request", "FILE",
                                     "JSON with messages, and perhaps tools, chat_template_kwargs",
                                     text_into(options.request_file));
    request->excludes(text);
    command.add_flag("--render", options.render, "Print the prompt itself, not its ids")
        ->needs(request);
    add_value(command, "--chat-template", "FILE", kTemplateHelp, text_into(options.chat_template))
        ->needs(request);
    command.final_callback([this, text, request] {
      require_one_of(text, request);
      status_ = tokenize(tokenize_);
    });
  }

  void add_inspect() {
    CLI::App& command =
        add_command("inspect", "Show a model's shapes, formats, memory and kernels",
                    "Loads no weights. The MOERUN_ variables apply, as in a run.\n"
                    "Without a GPU, --gpu-memory shows the plan for a card of that size.\n\n"
                    "  moerun inspect MODEL --quantize q4m --context 8192");
    add_model_or_synthetic(command, inspect_);
    add_draft(command, inspect_);
    command.final_callback([this] { status_ = inspect(inspect_); });
  }

  void add_quantize() {
    CLI::App& command =
        add_command("quantize", "Write a quantized checkpoint, which mlx-lm loads too",
                    "OUT appears only once it is whole.\n\n"
                    "  moerun quantize MODEL model-q4m");
    add_value(command, "MODEL", "", kModelHelp, text_into(quantize_.model))->required();
    add_value(command, "OUT", "", "A folder that does not exist yet", text_into(quantize_.output))
        ->required();
    add_value(command, "--format", "FORMAT", quantization_names() + " (default: q4m)",
              [this](const std::string& name) { quantize_.format = parse_quantization(name); });
    command.final_callback([this] { status_ = quantize(quantize_); });
  }

  void add_trace() {
    CLI::App& command = add_command(
        "trace", "Print the model's predictions at each position of a text",
        "Each row has chunk, pos, target, nll, top_ids and top_logits, separated by tabs.\n\n"
        "  moerun trace MODEL --text prose.txt --device reference > reference.tsv");
    TraceOptions& options = trace_;
    CLI::Option* text =
        add_value(command, "--text", "FILE", "The text to feed", text_into(options.text_file));
    CLI::Option* ids = add_value(command, "--ids", "FILE", "Token ids, separated by whitespace",
                                 text_into(options.ids_file));
    ids->excludes(text);
    add_value(command, "--prefill", "N", "Feed the first N tokens as one step (default: 0)",
              count_into(options.prefill, 0));
    add_value(command, "--width", "W", "Then feed W tokens a step (default: 1)",
              count_into(options.width, 1));
    add_value(command, "--batch", "S", "Each line is a sequence, and up to S share steps",
              count_into(options.batch, 1, kMaxSequences));
    add_value(command, "--logits", "OUT.npy", "Write all logits, as f32 [tokens, vocabulary]",
              text_into(options.logits_file));
    add_value(command, "--draft-logits", "OUT.npy",
              "Write those of the MTP head's first two drafts",
              text_into(options.draft_logits_file))
        ->excludes("--batch");
    add_model_or_synthetic(command, options.model);
    command.final_callback([this, text, ids] {
      require_one_of(text, ids);
      status_ = trace(trace_);
    });
  }

  void add_compare() {
    CLI::App& command = add_command(
        "compare", "Compare two traces, or two files of logits, of the same tokens",
        "Traces: exits 1 if the best tokens differ at a decided position, or if none is decided.\n"
        "Logits (.npy): prints the mean KL divergence of B from A.\n\n"
        "  moerun compare reference.tsv cpu.tsv");
    CompareOptions& options = compare_;
    add_value(command, "A", "", "The trace to trust", text_into(options.first_file))->required();
    add_value(command, "B", "", "The trace to check", text_into(options.second_file))->required();
    add_value(command, "--decided", "X",
              "The lead of A's best logit over its second that decides a position (default: 2)",
              [&](const std::string& value) { options.decided = number_within(value, 0.0, 1e9); });
    command.final_callback([this] { status_ = compare(compare_); });
  }

  void add_bench() {
    CLI::App& command = add_command(
        "bench", "Measure prefill and decode speed",
        "A rate is the median of at least three runs after a warm-up, over all streams.\n\n"
        "  moerun bench --synthetic configs/qwen3-30b-a3b.json --vs MOERUN_FUSED_MOE=0");
    BenchOptions& options = bench_;
    const auto read_prompts = [&](const std::string& list) {
      options.prompts.clear();
      for (const std::string_view length : split(list, ",")) {
        options.prompts.push_back(number_within(length, 0, kMaxContext));
      }
      std::erase(options.prompts, 0);
    };
    add_value(command, "-p", "N,...", "Prompt lengths to time; 0 for none (default: 512)",
              read_prompts);
    add_value(command, "-n", "N", "Decode steps to time; 0 for none (default: 128)",
              count_into(options.tokens, 0));
    add_value(command, "--depth", "D", "Tokens in the cache before each test (default: 0)",
              count_into(options.depth, 0));
    add_value(command, "--streams", "S", "Sequences that run together (default: 1)",
              count_into(options.streams, 1, kMaxSequences));
    add_value(command, "--repeat", "P", "Decode random tokens, repeating each with probability P",
              [&](const std::string& value) { options.repeat = number_within(value, 0.0, 1.0); });
    add_value(command, "--accept", "P",
              "With --draft, simulate drafts that are right with probability P",
              [&](const std::string& value) { options.accept = number_within(value, 0.0, 1.0); });
    const auto read_versus = [&](const std::string& assignment) {
      with_assignment({}, assignment);
      options.versus = assignment;
    };
    add_value(command, "--vs", "VAR=VALUE", "Add an arm with one MOERUN_ variable changed",
              read_versus);
    command.add_flag("--json", options.json, "Print one JSON object a line");
    add_model_or_synthetic(command, options.model);
    options.model.draft = DraftMode::off;
    add_draft(command, options.model);
    add_sampling_flags(command, options.sampling, "Sampling (default: greedy)");
    command.final_callback([this] {
      if (bench_.prompts.empty() && bench_.tokens == 0) {
        throw CLI::ValidationError("-p 0 and -n 0 leave nothing to measure");
      }
      const bool drafts = bench_.model.draft != DraftMode::off;
      if (bench_.accept && !drafts) {
        throw CLI::ValidationError("--accept needs --draft auto, ngram or mtp");
      }
      if (bench_.repeat && drafts && !bench_.accept) {
        throw CLI::ValidationError("--repeat with --draft needs --accept");
      }
      status_ = bench(bench_);
    });
  }

  void add_tune() {
    CLI::App& command =
        add_command("tune", "Measure where each kernel is fastest on a device, and remember it",
                    "Later runs on that device choose their kernels by the results.\n\n"
                    "  moerun tune --csv sweep.csv");
    add_device(command, tune_.device);
    add_threads(command, tune_.threads);
    add_value(command, "--csv", "FILE", "Write every timing", text_into(tune_.csv_file));
    command.final_callback([this] { status_ = tune(tune_); });
  }

  CLI::App app_{"Runs quantized mixture-of-experts models on a GPU or a CPU.", "moerun"};
  GenerateOptions generate_;
  ChatOptions chat_;
  ServeOptions serve_;
  PullOptions pull_;
  ListOptions list_;
  RemoveOptions remove_;
  TokenizeOptions tokenize_;
  ModelOptions inspect_;
  QuantizeOptions quantize_;
  TraceOptions trace_;
  CompareOptions compare_;
  BenchOptions bench_;
  TuneOptions tune_;
  int status_ = 0;
};

// A file or a socket would otherwise take a closed stream's number, and receive its text.
void fill_standard_streams() {
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) < 0 && open("/dev/null", O_RDWR) != stream) {
      fail("descriptor {} is closed, and /dev/null cannot take its place", stream);
    }
  }
}

// glibc reserves 64 MiB of addresses for each thread's heap, and `ulimit -v` counts them all.
void share_heap_if_addresses_are_limited() {
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    mallopt(M_ARENA_MAX, 1);
  }
}

}  // namespace
}  // namespace moerun::cli

int main(int argc, char** argv) {
  using namespace moerun::cli;
  std::signal(SIGPIPE, SIG_IGN);  // `print` reports a closed pipe to its caller.
  try {
    fill_standard_streams();
    share_heap_if_addresses_are_limited();
    return Program().run(argc, argv);
  } catch (const WrongUsage& error) {
    std::fprintf(stderr, "moerun: %s\n", without_controls(error.what()).c_str());
    return kWrongUsage;
  } catch (const std::bad_alloc&) {
    std::fputs("moerun: out of memory\n", stderr);
  } catch (const std::exception& error) {
    // A message may quote a name from a stranger's file.
    std::fprintf(stderr, "moerun: %s\n", without_controls(error.what()).c_str());
  }
  return kBadInput;
}
