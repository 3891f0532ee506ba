// Any bytes are refused with an Error, or are tensors that lie within them and fill their data.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "base/error.h"
#include "checkpoint/safetensors.h"

namespace {

constexpr std::size_t kLengthBytes = 8;

void read_file_of(std::string_view file) {
  moerun::Tensors tensors;
  try {
    tensors = moerun::read_tensors("input", moerun::StoredBytes::of_memory(std::string(file)));
  } catch (const moerun::Error&) {
    return;
  }
  std::uint64_t used = 0;
  std::memcpy(&used, file.data(), kLengthBytes);
  used += kLengthBytes;
  for (const auto& [name, tensor] : tensors) {
    used += tensor.data.head(tensor.data.size()).size();
  }
  if (used != file.size()) {
    std::abort();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  read_file_of(input);
  // Few mutations keep the length in step with the header, so it is also tried ending at a "}}".
  if (const std::size_t last = input.find("}}", kLengthBytes); last != input.npos) {
    const std::uint64_t length = last + 2 - kLengthBytes;
    std::string mended(input);
    std::memcpy(mended.data(), &length, kLengthBytes);
    read_file_of(mended);
  }
  return 0;
}
