// What reading a request takes of the budget. Each step reserves the most that it may need before
// it begins. tests/server/soak holds the estimates against the resident set.
#pragma once

#include <cstddef>
#include <string_view>

#include "base/files.h"
#include "server/memory_budget.h"

namespace moerun::server {

// Raises the reservation to that many bytes. Throws an ApiError if the budget lacks the room: 429,
// or 413 if it always will.
void reserve(Reservation& memory, std::size_t bytes, Claim claim = Claim::new_request);

// To parse a body, and to copy its strings into a conversation.
std::size_t memory_to_parse(std::string_view body);

// To read the lists and objects in a value, and to give them to a template.
std::size_t memory_to_read(const Json& value);

// To render and tokenize a text, or all the text in a value.
std::size_t memory_to_tokenize(std::size_t text_bytes);
std::size_t text_bytes_in(const Json& value);

// To hold a copy.
std::size_t memory_to_keep(const Json& value);

}  // namespace moerun::server
