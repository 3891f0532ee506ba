#include "text/bpe/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "text/utf8.h"

namespace moerun::bpe {
namespace {

using CodePoint = utf8proc_int32_t;

int combining_class(CodePoint code) {
  return utf8proc_get_property(code)->combining_class;
}

// utf8proc_decompose would do this too, but takes quadratic time to order a long run of marks.
std::vector<CodePoint> decompose(std::string_view text, bool compatibility) {
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  std::vector<CodePoint> codes;
  codes.reserve(text.size());
  std::array<CodePoint, 18> parts{};  // Unicode promises that no character expands further.
  while (!text.empty()) {
    const utf8proc_ssize_t count = utf8proc_decompose_char(
        code_point_of(pop_front(text)), parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  const auto is_mark = [](CodePoint code) { return combining_class(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    std::ranges::stable_sort(begin, end, {}, combining_class);
  }
  return codes;
}

// utf8proc 2.8 swallows this Hangul vowel when it follows a syllable, so each one starts a new run.
constexpr CodePoint kJungseongOYae = 0x11A7;

void compose(std::vector<CodePoint>& codes) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  std::vector<CodePoint> composed;
  composed.reserve(codes.size());
  for (auto begin = codes.begin(); begin != codes.end();) {
    const auto end = std::find(begin + 1, codes.end(), kJungseongOYae);
    const utf8proc_ssize_t count = utf8proc_normalize_utf32(&*begin, end - begin, options);
    composed.insert(composed.end(), begin, begin + count);
    begin = end;
  }
  codes = std::move(composed);
}

// A printable Latin-1 byte is its own character. The other 68 take U+0100 onwards, in order.
struct ByteAlphabet {
  std::array<CodePoint, 256> code_of_byte{};
  std::array<int, 256 + 68> byte_of_code{};
};

constexpr ByteAlphabet kByteAlphabet = [] {
  ByteAlphabet alphabet;
  alphabet.byte_of_code.fill(-1);
  CodePoint next_spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const CodePoint code = printable ? byte : next_spare++;
    alphabet.code_of_byte[byte] = code;
    alphabet.byte_of_code[code] = byte;
  }
  return alphabet;
}();

}  // namespace

std::string to_normal_form(std::string_view text, NormalForm form) {
  std::vector<CodePoint> codes = decompose(text, form.compatibility);
  if (form.composed) {
    compose(codes);
  }
  std::string normal;
  normal.reserve(text.size());
  for (const CodePoint code : codes) {
    normal += utf8_of(code);
  }
  return normal;
}

std::string spell_bytes(std::string_view bytes) {
  std::string spelled;
  for (const char byte : bytes) {
    spelled += utf8_of(kByteAlphabet.code_of_byte[static_cast<unsigned char>(byte)]);
  }
  return spelled;
}

std::string unspell_bytes(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const char32_t code = code_point_of(pop_front(rest));
    if (code >= kByteAlphabet.byte_of_code.size() || kByteAlphabet.byte_of_code[code] < 0) {
      return std::string(token);
    }
    bytes += static_cast<char>(kByteAlphabet.byte_of_code[code]);
  }
  return bytes;
}

}  // namespace moerun::bpe
