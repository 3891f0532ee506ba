// Picks a product's kernel and shapes its blocks, from the card's features alone.
#pragma once

#include <variant>

#include "backend/gpu/features.h"
#include "backend/gpu/kernels/products/product.h"

namespace moerun::gpu {

struct ProductPlan {
  std::variant<VectorProduct, PlainVectorProduct, BatchProduct, PlainBatchProduct, TiledProduct>
      job;
  LaunchShape shape;
};

// Whether it gets the tiled product, which takes no pending factor and has no residual ending.
bool is_tiled(const Features& card, const Product& product);

ProductPlan plan_product(const Features& card, const Product& product);

}  // namespace moerun::gpu
