#pragma once

#include <openssl/sha.h>

#include <string>
#include <string_view>

#include "checkpoint/hub/remote.h"

namespace moerun::hub {

// Computes the kind of digest that the hub lists for a file.
class Checksum {
 public:
  explicit Checksum(const RemoteFile& file);

  void add(std::string_view bytes);

  // In hexadecimal. Nothing can be added afterwards.
  std::string finish();

 private:
  bool is_sha256_;
  SHA256_CTX sha256_{};
  SHA_CTX sha1_{};
};

}  // namespace moerun::hub
