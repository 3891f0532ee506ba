// Picks a product's kernel and shapes its blocks, from the card's features alone.
#pragma once

#include <variant>

#include "backend/gpu/features.h"
#include "backend/gpu/kernels/products/product.h"

namespace moerun::gpu {

struct ProductPlan {
  std::variant<VectorProduct, PlainVectorProduct, OctetProduct, BatchProduct, PlainBatchProduct,
               TiledProduct, PersistentProduct>
      job;
  LaunchShape shape;
};

// Whether it gets a tiled product, persistent or not. Those take no pending factor and have no
// residual ending.
bool is_tiled(const Features& card, const Product& product);

// For a product that may store parts to be added up later: its best Product::column_parts.
constexpr int kMostColumnParts = 8;
constexpr int kMostRowsOfColumnParts = 2048;
int column_parts(const Features& card, Product product);

ProductPlan plan_product(const Features& card, const Product& product);

}  // namespace moerun::gpu
