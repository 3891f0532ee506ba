#include "text/bpe/decoder.h"

#include <charconv>

#include "text/bpe/pattern.h"
#include "text/bpe/pre_tokenizer.h"
#include "text/bpe/unicode.h"

namespace moerun::bpe {
namespace {

// "<0x41>" is the byte 0x41.
std::string decode_fallback_byte(std::string_view token) {
  unsigned char byte = 0;
  if (token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
      std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) {
    return {static_cast<char>(byte)};
  }
  return std::string(token);
}

}  // namespace

Decoder::Decoder(const Field& field) : steps_(field) {
  if (!field) {  // Then tokens are joined with spaces.
    steps_.add([](std::string_view token) { return " " + std::string(token); });
    strips_leading_space_ = true;
  }
  bool is_fused = false;   // Later steps would see the whole text as one token.
  bool has_bytes = false;  // Later steps would see characters that span tokens.
  for (const Field& step : steps_of(field, "decoders")) {
    const std::string type = step["type"].text();
    if (type == "Strip" && is_fused) {
      add_strip(step);
    } else if (type != "Fuse") {
      if (is_fused || has_bytes) {
        step["type"].reject("is " + type + ", which is not supported after the steps before it");
      }
      add_token_step(step);
    }
    is_fused = is_fused || type == "Fuse" || type == "ByteLevel";
    has_bytes = has_bytes || type == "ByteFallback";
  }
}

void Decoder::add_token_step(const Field& step) {
  const std::string type = step["type"].text();
  if (type == "ByteLevel") {
    steps_.add(unspell_bytes);
    is_byte_level_ = true;
  } else if (type == "ByteFallback") {
    steps_.add(decode_fallback_byte);
  } else if (type == "Replace") {
    steps_.add(read_replace(step));
  } else if (type == "Metaspace") {
    const Metaspace settings(step);
    const Pattern space = Pattern::literal(settings.replacement, step.place());
    steps_.add([space](std::string_view token) { return space.replace(token, " "); });
    strips_leading_space_ = settings.prepend != Metaspace::Prepend::kNever;
  } else {
    step["type"].unsupported();
  }
}

void Decoder::add_strip(const Field& step) {
  const double spaces = step["start"].number() + (strips_leading_space_ ? 1 : 0);
  if (step["content"].text() != " " || step["stop"].number() != 0 || spaces > 1) {
    step.unsupported();
  }
  strips_leading_space_ = spaces == 1;
}

}  // namespace moerun::bpe
