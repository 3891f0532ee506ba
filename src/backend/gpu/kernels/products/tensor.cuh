#pragma once

#include "backend/gpu/kernels/products/tensor.h"
#include "backend/gpu/kernels/products/tensor_batch.cuh"
#include "backend/gpu/kernels/products/tensor_octet.cuh"
#include "backend/gpu/kernels/products/tensor_persistent.cuh"
#include "backend/gpu/kernels/products/tensor_tiled.cuh"
#include "backend/gpu/kernels/products/tensor_vector.cuh"

namespace moerun::gpu {

template <DecoderKind kKind>
void TensorProducts<kKind>::launch(Queue& queue, const VectorProduct& job,
                                   const LaunchShape& shape) {
  launch_slices<tensor::RingSlice<DecoderOf<kKind>>>(queue, job, shape);
}

template <DecoderKind kKind>
void TensorProducts<kKind>::launch(Queue& queue, const OctetProduct& job,
                                   const LaunchShape& shape) {
  if constexpr (OctetProduct::takes(kKind)) {
    enqueue(queue, tensor::octet_kernel<DecoderOf<kKind>>, shape, job);
  }
}

template <DecoderKind kKind>
void TensorProducts<kKind>::launch(Queue& queue, const BatchProduct& job,
                                   const LaunchShape& shape) {
  enqueue(queue, tensor::batch_kernel<DecoderOf<kKind>>, shape, job);
}

template <DecoderKind kKind>
void TensorProducts<kKind>::launch(Queue& queue, const TiledProduct& job,
                                   const LaunchShape& shape) {
  [&]<int... kShapes>(std::integer_sequence<int, kShapes...>) {
    (tensor::launch_tiled<DecoderOf<kKind>, TiledKind{kShapes}>(queue, job, shape), ...);
  }(std::make_integer_sequence<int, std::size(kTiledShapes)>{});
}

template <DecoderKind kKind>
void TensorProducts<kKind>::launch(Queue& queue, const PersistentProduct& job,
                                   const LaunchShape& shape) {
  using Decoder = DecoderOf<kKind>;
  if constexpr (PersistentProduct::takes(kKind)) {
    enqueue(queue, persistent::persistent_kernel<Decoder>,
            {shape.blocks, shape.threads, sizeof(persistent::Memory<Decoder>)}, job);
  }
}

}  // namespace moerun::gpu
