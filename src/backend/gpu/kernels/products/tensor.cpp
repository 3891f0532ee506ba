#include "backend/gpu/kernels/products/tensor.h"

namespace moerun::gpu {
namespace {

template <class Job>
void launch_for_decoder(Queue& queue, const Job& job, const LaunchShape& shape) {
  with_decoder_kind(job.weights.format, [&](auto kind) {
    TensorProducts<decltype(kind)::value>::launch(queue, job, shape);
  });
}

}  // namespace

void launch_kernel(Queue& queue, const VectorProduct& job, const LaunchShape& shape) {
  launch_for_decoder(queue, job, shape);
}

void launch_kernel(Queue& queue, const OctetProduct& job, const LaunchShape& shape) {
  launch_for_decoder(queue, job, shape);
}

void launch_kernel(Queue& queue, const BatchProduct& job, const LaunchShape& shape) {
  launch_for_decoder(queue, job, shape);
}

void launch_kernel(Queue& queue, const TiledProduct& job, const LaunchShape& shape) {
  launch_for_decoder(queue, job, shape);
}

void launch_kernel(Queue& queue, const PersistentProduct& job, const LaunchShape& shape) {
  launch_for_decoder(queue, job, shape);
}

}  // namespace moerun::gpu
