#pragma once

#include <cstdint>

#include "backend/device.h"
#include "checkpoint/checkpoint.h"
#include "runner/options.h"

namespace moerun {

// Throws an Error, which says what would fit, if the weights in files of so many bytes are more
// than the cards and the host together have free. The checkpoint has only its config or its
// headers.
void require_room_for_download(const ModelOptions& options, Device device,
                               const Checkpoint& unfinished, std::int64_t file_bytes);

}  // namespace moerun
