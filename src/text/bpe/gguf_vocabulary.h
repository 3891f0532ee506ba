#pragma once

#include "checkpoint/gguf/file.h"
#include "text/bpe/file.h"

namespace moerun::bpe {

// The tokenizer.json that a GGUF file's vocabulary was taken from. Throws an Error that names the
// key if there is none, or if its kind or its pre-tokenizer is unknown.
File read_gguf_vocabulary(const gguf::File& file);

}  // namespace moerun::bpe
