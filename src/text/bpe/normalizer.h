#pragma once

#include "text/bpe/file.h"
#include "text/bpe/rewrite.h"

namespace moerun::bpe {

// What is done to the text before it is split.
Rewrites read_normalizer(const Field& field);

}  // namespace moerun::bpe
