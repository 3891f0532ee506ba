// From the metadata of a GGUF file to the config.json that its family reads.
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/gguf/file.h"

namespace moerun::gguf {

struct Translation {
  Config config;
  int layers = 0;
  int blocks = 0;                 // With those after the layers, which only draft.
  int paired_head_size = 0;       // As in BlockRows, for queries and keys.
  bool cycles_key_heads = false;  // As in StoredOrder.
  bool splits_qkv_and_z = false;  // Likewise.
};

// Throws an Error for an architecture that moerun lacks, or a key that is missing or wrong.
Translation translate(const File& file);

}  // namespace moerun::gguf
