// From the names that families ask for, which are MLX's, to GGUF's.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moerun::gguf {

// Where a module's rows may be.
struct Place {
  std::string name;        // Without ".weight" or ".bias".
  bool is_joined = false;  // Whether the tensor holds other modules' rows too.
  // Ours start this many times their own count before its end; 0 for its start.
  int from_end = 0;
};

// The places to try for a module or a bare tensor, the usual one first. None for an unknown name.
std::vector<Place> places_of(std::string_view module, bool is_stack);

// The name that a module has if the draft head is a layer of that number.
std::string with_draft_head_in(int block, std::string_view module);

// The key, after the architecture's name, that stands for a tensor of integers.
std::string key_of_integers(std::string_view tensor);

}  // namespace moerun::gguf
