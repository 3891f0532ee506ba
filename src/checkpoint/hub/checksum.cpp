#include "checkpoint/hub/checksum.h"

#include <fmt/format.h>

#include <vector>

namespace moerun::hub {

Checksum::Checksum(const RemoteFile& file) : is_sha256_(file.digest.size() == kSha256Digits) {
  if (is_sha256_) {
    SHA256_Init(&sha256_);
  } else {
    SHA1_Init(&sha1_);
  }
  if (!file.lfs) {
    add(fmt::format("blob {}{}", file.size, '\0'));
  }
}

void Checksum::add(std::string_view bytes) {
  if (is_sha256_) {
    SHA256_Update(&sha256_, bytes.data(), bytes.size());
  } else {
    SHA1_Update(&sha1_, bytes.data(), bytes.size());
  }
}

std::string Checksum::finish() {
  std::vector<unsigned char> digest(is_sha256_ ? SHA256_DIGEST_LENGTH : SHA_DIGEST_LENGTH);
  if (is_sha256_) {
    SHA256_Final(digest.data(), &sha256_);
  } else {
    SHA1_Final(digest.data(), &sha1_);
  }
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace moerun::hub
