// The commands, with their options as the command line gave them. Each returns its exit status,
// or throws an Error.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/quantization.h"
#include "runner/options.h"

namespace moerun::cli {

// The exit status is then 2.
struct WrongUsage : Error {
  using Error::Error;
};

struct ChatOptions : ConversationOptions {
  ModelOptions model;
  std::optional<std::string> chat_template;
};

struct GenerateOptions : ChatOptions {
  std::optional<std::string> prompt;
  std::vector<std::string> files;
  std::optional<std::string> schema_file;
  bool raw = false;
};

// More sequences add little to a CPU's total rate, and each may hold a large recurrent state.
constexpr int kParallelOnGpu = 32;
constexpr int kParallelOnCpu = 16;

struct ServeOptions : ChatOptions {
  std::string host = "127.0.0.1";
  int port = 8080;
  std::optional<std::string> alias;
  std::optional<std::string> api_key;
  std::optional<std::string> api_key_file;
  std::vector<std::string> origins;
  std::optional<int> parallel;
  int queue = 256;
  int request_memory_mib = 256;
  double drain_seconds = 30;
  std::string log = "text";  // Or json, or off.
};

struct PullOptions {
  std::string model;
  std::optional<Quantization> quantize;
};

struct ListOptions {
  bool json = false;
};

struct RemoveOptions : PullOptions {
  bool is_confirmed = false;
};

struct TokenizeOptions {
  std::string model;
  std::optional<std::string> text_file;  // Or else the request.
  std::optional<std::string> request_file;
  bool render = false;
  std::optional<std::string> chat_template;
};

struct QuantizeOptions {
  std::string model;
  std::string output;
  Quantization format = Quantization::q4m();
};

struct TraceOptions {
  ModelOptions model;
  std::optional<std::string> text_file;  // Or else the ids.
  std::optional<std::string> ids_file;
  int prefill = 0;
  int width = 1;
  std::optional<int> batch;
  std::optional<std::string> logits_file;
  std::optional<std::string> draft_logits_file;
};

struct CompareOptions {
  std::string first_file;
  std::string second_file;
  double decided = 2;
};

struct BenchOptions {
  ModelOptions model;
  SamplingOptions sampling;
  std::vector<int> prompts{512};  // Their lengths, none of them 0.
  int tokens = 128;
  int depth = 0;
  int streams = 1;
  std::optional<double> repeat;
  std::optional<double> accept;
  std::optional<std::string> versus;  // VAR=VALUE
  bool json = false;
};

struct TuneOptions {
  std::string device = "auto";
  int threads = 0;
  std::optional<std::string> csv_file;
};

int generate(const GenerateOptions& options);
int chat(const ChatOptions& options);
int serve(const ServeOptions& options);
int pull(const PullOptions& options);
int list(const ListOptions& options);
int remove(const RemoveOptions& options);
int tokenize(const TokenizeOptions& options);
int inspect(const ModelOptions& options);
int quantize(const QuantizeOptions& options);
int trace(const TraceOptions& options);
int compare(const CompareOptions& options);
int bench(const BenchOptions& options);
int tune(const TuneOptions& options);

}  // namespace moerun::cli
