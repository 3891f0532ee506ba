#include "server/generation.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/interruption.h"
#include "base/parse_number.h"
#include "text/utf8.h"

namespace moerun::server {
namespace {

constexpr std::size_t kMaxStops = 64;
constexpr std::size_t kMaxStopBytes = 1024;
constexpr std::size_t kMaxSaltBytes = 1024;
constexpr std::size_t kMaxLogitBiases = 900;  // The rest of kMaxBiases is for `min_tokens`.

// A text is tried in pieces of this size if it has more than 8 bytes for each token of the context.
constexpr std::size_t kPieceBytes = 64 << 10;
constexpr std::size_t kMostUntriedBytes = 2 << 20;

// The first that the request has.
Field first_of(const Field& body, std::initializer_list<std::string_view> names) {
  const auto* name = std::ranges::find_if(names, [&](auto one) { return bool(body[one]); });
  return body[name == names.end() ? *names.begin() : *name];
}

// Nothing for -1, which asks for any.
std::optional<std::uint64_t> read_seed(const Field& seed) {
  if (!seed.json().is_number_integer()) {
    seed.reject("must be a whole number");
  }
  const bool asks_for_any = !seed.json().is_number_unsigned() && seed.json() == -1;
  return asks_for_any ? std::nullopt : std::optional(seed.json().get<std::uint64_t>());
}

std::vector<std::string> read_stops(const Field& field) {
  const std::string limits =
      fmt::format("takes up to {} strings of {} bytes", kMaxStops, kMaxStopBytes);
  if (field.json().size() > kMaxStops) {
    field.reject(limits);
  }
  std::vector<std::string> stops;
  for (const Field& stop : field.one_or_more()) {
    if (stop.text().size() > kMaxStopBytes) {
      field.reject(limits);
    }
    stops.push_back(stop.text());
  }
  std::erase(stops, "");
  return stops;
}

std::vector<TokenId> read_stop_tokens(const ServedModel& model, const Field& list) {
  if (list.json().size() > kMaxStops) {
    list.reject(fmt::format("takes up to {} token ids", kMaxStops));
  }
  return list ? token_ids(model, list) : std::vector<TokenId>();
}

std::vector<TokenBias> read_biases(const ServedModel& model, const Field& object) {
  if (object.json().empty()) {
    return {};
  }
  const int highest = model.runner.setup().model.vocab_size - 1;
  const std::string form =
      fmt::format("an object with up to {} token ids from 0 to {}", kMaxLogitBiases, highest);
  if (!object.json().is_object() || object.json().size() > kMaxLogitBiases) {
    object.must_be(form);
  }
  std::vector<TokenBias> biases;
  for (const auto& [name, bias] : object.json().items()) {
    const std::optional<int> token = parse_number<int>(name);
    if (!token || *token < 0 || *token > highest || std::to_string(*token) != name) {
      object.must_be(form);
    }
    biases.push_back({*token, static_cast<float>(object.member(name, bias).number(-100, 100))});
  }
  return biases;
}

// Nothing for llama.cpp's -1.
std::optional<int> read_limit(const Field& body, std::string_view own_name) {
  if (const Field limit =
          first_of(body, {own_name, "max_completion_tokens", "max_tokens", "max_output_tokens"})) {
    return limit.integer(0);
  }
  const int limit = body["n_predict"] ? body["n_predict"].integer(-1) : -1;
  return limit < 0 ? std::nullopt : std::optional(limit);
}

std::string read_scope(const ApiRequest& request) {
  const Field salt = request.body["cache_salt"];
  if (salt && salt.text().size() > kMaxSaltBytes) {
    salt.reject(fmt::format("takes up to {} bytes", kMaxSaltBytes));
  }
  return fmt::format("{}:{}", request.key, salt.text_or(""));
}

[[noreturn]] void refuse_length(const ServedModel& model, std::size_t tokens) {
  const std::string message =
      fmt::format("prompt is too long: {} tokens > {} maximum", tokens, model.runner.context());
  throw ApiError(400, message, "", kOverflowCode);
}

// Its first bytes, up to the end of a character.
std::string_view first_piece(std::string_view text) {
  std::size_t length = std::min(text.size(), kPieceBytes);
  while (length < text.size() && is_continuation(text[length])) {
    ++length;
  }
  return text.substr(0, length);
}

}  // namespace

void ApiRequest::need(std::size_t bytes) const {
  check_interruption();
  reserve(memory, memory.bytes() + bytes);
}

ReplyOptions read_options(const ApiRequest& request, std::string_view limit_name) {
  const Field& body = request.body;
  ReplyOptions options = static_cast<const ReplyOptions&>(request.model.defaults);
  options.sampling = read_sampling(body, options.sampling);
  if (const Field seed = body["seed"]) {
    options.sampling.seed = read_seed(seed);
  }
  if (const std::optional<int> limit = read_limit(body, limit_name)) {
    options.max_tokens = std::clamp(*limit, 1, options.max_tokens.value_or(kMaxContext));
    options.keeps_tokens = *limit > 0;
  }
  if (const Field stops = first_of(body, {"stop_sequences", "stop"})) {
    options.stops = read_stops(stops);
  }
  options.stop_tokens = read_stop_tokens(request.model, body["stop_token_ids"]);
  options.biases = read_biases(request.model, body["logit_bias"]);
  options.min_tokens = body["min_tokens"] ? body["min_tokens"].integer(0) : 0;
  options.ignores_eos = body["ignore_eos"].flag_or(false);
  options.cache_scope = read_scope(request);
  return options;
}

void require_fit(const ServedModel& model, const std::vector<TokenId>& prompt) {
  if (prompt.empty()) {
    throw ApiError(400, "the prompt is empty");
  }
  if (std::ssize(prompt) > model.runner.context()) {
    refuse_length(model, prompt.size());
  }
}

void require_room_for(const ServedModel& model, const std::vector<std::string_view>& texts) {
  const std::size_t context = model.runner.context();
  std::size_t bytes = 0;
  for (const std::string_view text : texts) {
    bytes += text.size();
  }
  if (bytes <= std::clamp(8 * context, kPieceBytes, kMostUntriedBytes)) {
    return;
  }
  std::size_t tokens = 0;
  std::size_t tried = 0;
  for (std::string_view rest : texts) {
    while (!rest.empty()) {
      check_interruption();
      const std::string_view piece = first_piece(rest);
      rest.remove_prefix(piece.size());
      tried += piece.size();
      tokens += model.runner.tokenize(piece, /*add_special=*/false).size();
      // Cuts add a few tokens, and a template may leave some text out.
      if (tokens > 2 * context && tried >= kPieceBytes) {
        refuse_length(model, tokens * bytes / tried);
      }
    }
  }
}

std::vector<TokenId> tokenize_text(const ApiRequest& request, const std::string& text) {
  const std::size_t before = request.memory.bytes();
  request.need(memory_to_tokenize(text.size()));
  std::vector<TokenId> tokens =
      request.model.runner.tokenize(text, request.body["add_special_tokens"].flag_or(true));
  request.memory.resize(before + tokens.capacity() * sizeof(TokenId));
  return tokens;
}

std::vector<TokenId> token_ids(const ServedModel& model, const Field& list) {
  if (!list.is_list()) {
    list.reject("must be a list of token ids");
  }
  const int highest = model.runner.setup().model.vocab_size - 1;
  std::vector<TokenId> tokens;
  tokens.reserve(list.json().size());
  // `items` would hold a field for each, which takes twenty times the memory.
  for (const Json& id : list.json()) {
    const bool is_plain = id.is_number_unsigned() && id.get<std::uint64_t>() <= unsigned(highest);
    tokens.push_back(
        is_plain
            ? id.get<TokenId>()
            : Field(id, fmt::format("{}[{}]", list.path(), tokens.size())).integer(0, highest));
  }
  return tokens;
}

std::string text_of(const ApiRequest& request, const std::vector<TokenId>& tokens) {
  const ModelText& text = request.model.runner.text();
  std::vector<TokenId> shown;
  std::size_t written = 0;
  for (const TokenId token : tokens) {
    shown.push_back(text.shown(token));
    written += most_json_bytes(text.tokenizer.bytes_of(shown.back()));
  }
  request.need(4 * written);  // The text and its JSON, each in a string that grows.
  return text.tokenizer.decode(shown);
}

}  // namespace moerun::server
