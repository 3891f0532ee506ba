#pragma once

#include "model/description.h"

namespace moerun::gpu {

// Throws an Error that names each feature of the model that the kernels lack.
void refuse_unsupported(const ModelDescription& model);

}  // namespace moerun::gpu
