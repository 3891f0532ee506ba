// What emulated kernels call. One thread runs at a time, as far as it can, and asynchronous work
// ends only when it is waited for, so a missing barrier or wait gives a wrong result. Kernels run
// one after another, so the rules of dependent launch are not checked.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#include "cuda_runtime_api.h"

extern dim3 threadIdx;
extern dim3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

namespace moerun::gpu {
constexpr int kEmulatedSharedBytes = 227 << 10;
extern thread_local std::uint8_t swizzled_memory[];
}  // namespace moerun::gpu

namespace emulator {

void run_grid(const std::function<void()>& kernel, dim3 blocks, int threads, int shared_bytes,
              int cluster_blocks);

// What each lane of the warp gave, once all have.
struct alignas(16) Gift {
  std::uint32_t words[8];
};
const Gift* exchange(const Gift& own);

// Barrier 0 is the whole block's. Returns how many threads voted.
int meet(int barrier, int threads, bool vote = false, bool waits = true);
void arrive_in_cluster();
void wait_for_cluster();

// Lets the other threads run, in a loop that waits for one of them.
void pause();

// An address of shared memory, in this block or another of its cluster.
std::uint8_t* shared(std::uint32_t address, int block = -1);

// Work that ends later, in groups.
enum class Unit : std::uint8_t { copies, products };
void begin(Unit unit, std::function<void()> work);
void commit(Unit unit);
void wait(Unit unit, int pending);
std::function<void()> take_last(Unit unit);  // Null if all is committed.

// units.cpp has the rest.
void copy_async(std::uint32_t to, const void* from, int bytes, bool valid);
void start_barrier(std::uint32_t barrier, int arrivals);
void arrive(std::uint32_t barrier, int bytes);
void arrive_after_copies(std::uint32_t barrier);
void copy_bulk(std::uint32_t to, const void* from, int bytes, std::uint32_t barrier);
void wait_for_barrier(std::uint32_t barrier, int parity);
void mma(float* sums, const std::uint32_t* a, std::uint32_t b0, std::uint32_t b1, bool is_f16);
void load_matrices(std::uint32_t* out, std::uint32_t row, bool transposed);
// With `a` null, the descriptor `shared_a` gives that operand too.
void wgmma(float* sums, int columns, const std::uint32_t* a, std::uint64_t shared_a,
           std::uint64_t b, bool transposed, bool adds);

}  // namespace emulator
