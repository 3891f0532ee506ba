#include "cli/llama_flags.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/fields.h"

namespace moerun::cli {
namespace {

// In these tables, `names` are separated by spaces, and a * at either end stands for anything.

struct Renamed {
  std::string_view names;
  std::string_view flag;          // Empty for MODEL.
  std::string_view defaults{};    // Values that ask for what moerun does without the flag.
  std::string_view new_values{};  // Each of llama.cpp's, and then ours.
};

constexpr auto kRenamed = std::to_array<Renamed>({
    {"-m --model -hf -hfr --hf-repo", ""},
    {"-c --ctx-size", "--context", "0"},
    {"--predict --n-predict", "--max-tokens", "-1 -2"},
    {"-t", "--threads", "-1"},
    {"-np", "--parallel", "-1"},
    {"-s", "--seed", "-1"},
    {"--temp", "--temperature"},
    {"--repeat-penalty", "--repetition-penalty"},
    {"-sys --system-prompt", "--system"},
    {"-r --reverse-prompt", "--stop"},
    {"-f", "--file"},
    {"-a", "--alias"},
    {"-d --n-depth", "--depth"},
    {"-jf --json-schema-file", "--schema"},
    {"--chat-template-file", "--chat-template"},
    {"-rea --reasoning", "--think", "auto"},
    {"--reasoning-budget", "--think", "-1", "0 off"},
    {"-ctk -ctv --cache-type-k --cache-type-v", "--cache-type", "f32 f16 bf16", "q8_0 q8"},
});

enum class Value : std::uint8_t { none, one, on_or_off };

struct Needless {
  std::string_view names;
  Value value;
  std::string_view why;
};

constexpr std::string_view kGpuLayers = "-ngl --gpu-layers --n-gpu-layers";
constexpr std::string_view kPlacement =
    "moerun fills the GPU and keeps the other experts in host memory. To take less, use "
    "--gpu-memory SIZE";
constexpr std::string_view kAlways = "moerun always does that";
constexpr std::string_view kReading = "moerun reads the weights into memory of its own";
constexpr std::string_view kThreads = "--threads is the one setting of the threads";
constexpr std::string_view kCache = "moerun sizes its prefix cache by --context and --parallel";

constexpr auto kNeedless = std::to_array<Needless>({
    {kGpuLayers, Value::one, kPlacement},
    {"-ncmoe --n-cpu-moe -ot --override-tensor --moe-cache-mib --moe-cache-cpu-share -fitt "
     "--fit-target -fitc --fit-ctx",
     Value::one, kPlacement},
    {"-cmoe --cpu-moe -kvo --kv-offload -nkvo --no-kv-offload --op-offload --no-op-offload "
     "--no-host",
     Value::none, kPlacement},
    {"-fit --fit", Value::on_or_off, kPlacement},
    {"-fa --flash-attn", Value::on_or_off, "moerun has one kind of attention, which is that one"},
    {"-b --batch-size -ub --ubatch-size", Value::one, "moerun chooses the size of its steps"},
    {"--jinja -cb --cont-batching --metrics --cache-prompt -kvu --kv-unified --no-context-shift "
     "--repack --webui --ui --no-mmproj --no-warmup --prefill-assistant --perf",
     Value::none, kAlways},
    {"-cnv --conversation -st --single-turn -i --interactive --no-display-prompt", Value::none,
     "`moerun chat` holds a conversation, and `moerun generate` prints one reply"},
    {"--reasoning-format", Value::one, "reasoning always comes apart from the answer"},
    {"--mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io -nr --no-repack --warmup "
     "--check-tensors",
     Value::none, kReading},
    {"-tb --threads-batch --threads-http --prio --prio-batch --poll --poll-batch", Value::one,
     kThreads},
    {"--cache-reuse -cram --cache-ram -ctxcp --ctx-checkpoints --swa-checkpoints -cpent "
     "--checkpoint-every-n-tokens -dt --defrag-thold -sps --slot-prompt-similarity",
     Value::one, kCache},
    {"--swa-full -no-kvu --no-kv-unified --cache-idle-slots --no-cache-idle-slots", Value::none,
     kCache},
});

struct Refused {
  std::string_view names;
  std::string_view advice;
};

constexpr auto kRefused = std::to_array<Refused>({
    {"-dev -sm --split-mode -ts --tensor-split -mg --main-gpu --list-devices --rpc",
     "name the cards with --device cuda:0,cuda:1, and moerun splits the layers by their memory"},
    {"--spec-* --draft-* *-draft -md -hfd -hfrd -ngld -devd -ctkd -ctvd -otd -cmoed -ncmoed -td "
     "-tbd -Cd -Cbd -Crd -lcs -lcd --lookup-cache-*",
     "moerun needs no second model. Use --draft auto, off, ngram or mtp"},
    {"-hff --hf-file -mu --model-url -dr --docker-repo *-default --fim-*",
     "give MODEL as OWNER/REPO:TAG, or a path"},
    {"-hft --hf-token", "set HF_TOKEN"},
    {"--offline", "set HF_HUB_OFFLINE=1"},
    {"-cl --cache-list", "use `moerun list`"},
    {"-j --json-schema --grammar --grammar-file",
     "use `moerun generate --schema FILE`, or structured_outputs in a request"},
    {"-l --logit-bias --ignore-eos", "put logit_bias or ignore_eos in a request"},
    {"--chat-template-kwargs --reasoning-budget-message",
     "use --think on or off, or chat_template_kwargs in a request"},
    {"-no-cnv --no-conversation", "use `moerun generate --raw`"},
    {"-sysf --system-prompt-file", "use --system \"$(cat FILE)\""},
    {"--samplers --sampler-seq --sampling-seq --top-nsigma --top-n-sigma --xtc-* --typical* "
     "--repeat-last-n --dry-* --adaptive-* --dynatemp-* --mirostat*",
     "moerun samples by --temperature, --top-k, --top-p, --min-p and three penalties"},
    {"--rope-* --yarn-* --override-kv",
     "moerun takes these from the model's config.json or header"},
    {"--context-shift --keep", "moerun never cuts a prompt. Raise --context"},
    {"--lora* --control-vector*", "moerun has no adapters. Merge them into the weights first"},
    {"-mm -mmu --mmproj* --no-mmproj-* --image* --media-path -mv --model-vocoder --tts-*",
     "moerun knows only text, so leave it out"},
    {"--embedding* --embd-* --rerank* --pooling", "moerun only generates text"},
    {"--numa -C -Cr -Cb -Crb --cpu-mask* --cpu-range* --cpu-strict*",
     "start moerun under numactl or taskset"},
    {"--ssl-* --api-prefix --path", "put a reverse proxy in front of moerun"},
    {"--models-* --no-models-*",
     "start a server for each model, and a router in front: see deploy/cluster.py"},
    {"--log-* --no-log-* -v --verbose* -lv --verbosity",
     "messages go to standard error, and `moerun serve` has --log text, json or off"},
    {"--no-cache-prompt", "give each request a cache_salt of its own"},
    {"--slots --no-slots --slot-save-path --props", "/metrics tells what the server is doing"},
    {"--no-jinja --skip-chat-parsing -sp --special -e --escape --no-escape -nocb "
     "--no-cont-batching --no-webui* --no-ui* --webui-* --ui-* --tools --tags --reuse-port -to "
     "--timeout --sleep-idle-seconds --no-perf --color -co -bs --backend-sampling --spm-infill "
     "--no-prefill-assistant",
     "moerun has no such setting, so leave it out"},
});

bool is_among(std::string_view word, std::string_view names) {
  return std::ranges::any_of(split(names, " "), [&](std::string_view name) {
    if (name.starts_with('*')) {
      return word.starts_with("--") && word.ends_with(name.substr(1));
    }
    return name.ends_with('*') ? word.starts_with(name.substr(0, name.size() - 1))
                               : !name.empty() && word == name;
  });
}

template <class Entry, std::size_t kCount>
const Entry* find_in(const std::array<Entry, kCount>& table, std::string_view flag) {
  const auto* const found =
      std::ranges::find_if(table, [&](const Entry& entry) { return is_among(flag, entry.names); });
  return found == table.end() ? nullptr : found;
}

class Translator {
 public:
  Translator(std::span<const std::string> words, const FlagFinder& find_own)
      : unread_(words), find_own_(find_own) {}

  std::vector<std::string> run() && {
    while (!unread_.empty() && unread_.front() != "--") {
      translate(take());
    }
    written_.insert(written_.end(), unread_.begin(), unread_.end());
    return std::move(written_);
  }

 private:
  const std::string& take() {
    const std::string& word = unread_.front();
    unread_ = unread_.subspan(1);
    return word;
  }

  void translate(const std::string& word) {
    const std::size_t equals = word.starts_with("--") ? word.find('=') : word.npos;
    flag_ = word.substr(0, equals);
    attached_ = equals == word.npos ? std::nullopt : std::optional(word.substr(equals + 1));
    if (const OwnFlag own = find_own_(flag_); own != OwnFlag::no) {
      written_.push_back(word);
      if (own == OwnFlag::with_value && !attached_ && !unread_.empty()) {
        pass_value();
      }
    } else if (const Renamed* const renamed = find_in(kRenamed, flag_)) {
      rename(*renamed);
    } else if (const Needless* const needless = find_in(kNeedless, flag_)) {
      drop(*needless);
    } else if (const Refused* const refused = find_in(kRefused, flag_)) {
      throw WrongUsage(fmt::format("{} is llama.cpp's: {}", flag_, refused->advice));
    } else {
      written_.push_back(word);
    }
  }

  void pass_value() {
    if (written_.emplace_back(take()) == "-1" &&
        is_among(flag_, "-n --seed --threads --parallel")) {
      throw WrongUsage(fmt::format("{} -1 is llama.cpp's: for the default, leave it out", flag_));
    }
  }

  std::string value() {
    if (!attached_ && unread_.empty()) {
      throw WrongUsage(fmt::format("{} needs a value", flag_));
    }
    return attached_ ? *attached_ : take();
  }

  void rename(const Renamed& entry) {
    const std::string given = value();
    if (entry.flag.empty()) {
      written_.push_back(given);
    } else if (find_own_(std::string(entry.flag)) != OwnFlag::with_value) {
      throw WrongUsage(fmt::format("{} is llama.cpp's, and of no use here: leave it out", flag_));
    } else if (!is_among(given, entry.defaults)) {
      const std::vector<std::string_view> pair = split(entry.new_values, " ");
      write(entry.flag, pair.size() == 2 && given == pair[0] ? pair[1] : given);
    }
  }

  void drop(const Needless& entry) {
    const bool has_value =
        entry.value == Value::one || (entry.value == Value::on_or_off && !unread_.empty() &&
                                      is_among(unread_.front(), "on off auto 0 1"));
    const std::string given = has_value ? value() : "";
    if (entry.names == kGpuLayers && given == "0") {
      write("--device", "cpu");
    } else {
      tell(fmt::format("note: {} is ignored: {}", flag_, entry.why));
    }
  }

  // -ctk and -ctv say the same thing twice.
  void write(std::string_view flag, std::string_view value) {
    const std::array pair = {std::string(flag), std::string(value)};
    if (std::ranges::search(written_, pair).empty()) {
      written_.insert(written_.end(), pair.begin(), pair.end());
    }
  }

  std::span<const std::string> unread_;
  const FlagFinder& find_own_;
  std::vector<std::string> written_;
  std::string flag_;                     // That is being translated,
  std::optional<std::string> attached_;  // and what follows its "=".
};

}  // namespace

std::vector<std::string> with_own_flags(const std::vector<std::string>& words,
                                        const FlagFinder& find_own) {
  return Translator(words, find_own).run();
}

}  // namespace moerun::cli
