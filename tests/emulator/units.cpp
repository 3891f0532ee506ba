// The copy engines and the tensor cores.
#include <array>
#include <cstdlib>
#include <unordered_map>
#include <utility>

#include "base/numeric.h"
#include "emulator.h"

namespace emulator {
namespace {

struct Barrier {
  int arrivals = 0;
  int arrived = 0;
  int bytes = 0;  // Announced, and not yet on their way.
  int phases = 0;
  std::vector<std::function<void()>> works{};

  void flip_if_complete() {
    if (arrived == arrivals && bytes == 0) {
      arrived = 0;
      ++phases;
    }
  }
};

Barrier& barrier_at(std::uint32_t address) {
  static std::unordered_map<const void*, Barrier> barriers;
  return barriers[shared(address)];
}

int lane() {
  return static_cast<int>(threadIdx.x % 32);
}

double half_of(std::uint32_t pair, int half, bool is_f16) {
  return is_f16 ? moerun::from_f16(pair >> 16 * half) : moerun::from_bf16(pair >> 16 * half);
}

double in_shared(std::uint32_t unswizzled) {
  std::uint16_t bits = 0;
  std::memcpy(&bits, shared(unswizzled ^ (unswizzled >> 7 & 7) << 4), sizeof bits);
  return moerun::from_bf16(bits);
}

// The two rows of an A operand whose sums this lane holds.
using Rows = std::array<std::array<double, 16>, 2>;

Rows rows_of(const Gift* lanes, bool is_f16 = false) {
  Rows rows;
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 2; ++row) {
      rows[row][k] =
          half_of(lanes[lane() / 4 * 4 + k / 2 % 4].words[k / 8 * 2 + row], k % 2, is_f16);
    }
  }
  return rows;
}

template <class Element>
void add_column(const Rows& rows, float& upper, float& lower, const Element& element) {
  double sums[2] = {upper, lower};
  for (int k = 0; k < 16; ++k) {
    const double value = element(k);
    sums[0] += rows[0][k] * value;
    sums[1] += rows[1][k] * value;
  }
  upper = static_cast<float>(sums[0]);
  lower = static_cast<float>(sums[1]);
}

}  // namespace

// Until it ends, the destination holds NaNs.
void copy_async(std::uint32_t to, const void* from, int bytes, bool valid) {
  if ((to | bytes | (valid ? reinterpret_cast<std::uintptr_t>(from) : 0)) % 16 != 0) {
    std::abort();
  }
  std::memset(shared(to), 0xff, bytes);
  begin(Unit::copies, [to, bytes, source = valid ? from : nullptr] {
    source != nullptr ? std::memcpy(shared(to), source, bytes) : std::memset(shared(to), 0, bytes);
  });
}

void start_barrier(std::uint32_t barrier, int arrivals) {
  barrier_at(barrier) = {arrivals};
}

void arrive(std::uint32_t address, int bytes) {
  Barrier& barrier = barrier_at(address);
  ++barrier.arrived;
  barrier.bytes += bytes;
  barrier.flip_if_complete();
}

void arrive_after_copies(std::uint32_t address) {
  while (std::function<void()> work = take_last(Unit::copies)) {
    barrier_at(address).works.push_back(std::move(work));
  }
  arrive(address, 0);
}

void copy_bulk(std::uint32_t to, const void* from, int bytes, std::uint32_t address) {
  copy_async(to, from, bytes, true);
  Barrier& barrier = barrier_at(address);
  barrier.works.push_back(take_last(Unit::copies));
  barrier.bytes -= bytes;
  barrier.flip_if_complete();
}

void wait_for_barrier(std::uint32_t address, int parity) {
  Barrier& barrier = barrier_at(address);
  while (barrier.phases % 2 == parity) {
    pause();
  }
  for (const auto& work : std::exchange(barrier.works, {})) {
    work();
  }
}

void mma(float* sums, const std::uint32_t* a, std::uint32_t b0, std::uint32_t b1, bool is_f16) {
  const Gift* lanes = exchange({{a[0], a[1], a[2], a[3], b0, b1}});
  const Rows rows = rows_of(lanes, is_f16);
  for (int i = 0; i < 2; ++i) {
    const Gift* column = lanes + 4 * (lane() % 4 * 2 + i);
    add_column(rows, sums[i], sums[2 + i],
               [&](int k) { return half_of(column[k / 2 % 4].words[4 + k / 8], k % 2, is_f16); });
  }
}

void load_matrices(std::uint32_t* out, std::uint32_t row, bool transposed) {
  Gift own{};
  std::memcpy(own.words, shared(row), 16);
  const Gift* rows = exchange(own);
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    const auto element = [&](int half) {
      return rows[lane() % 4 * 2 + half].words[lane() / 8] >> lane() / 4 % 2 * 16 & 0xffff;
    };
    out[matrix] = transposed ? element(0) | element(1) << 16 : rows[lane() / 4].words[lane() % 4];
  }
}

void wgmma(float* sums, int columns, const std::uint32_t* a, std::uint64_t shared_a,
           std::uint64_t b, bool transposed, bool adds) {
  const Rows held = a == nullptr ? Rows{} : rows_of(exchange({{a[0], a[1], a[2], a[3]}}));
  begin(Unit::products, [=] {
    Rows rows = held;
    for (int i = 0; a == nullptr && i < 32; ++i) {
      const int row = threadIdx.x / 32 % 4 * 16 + i / 16 * 8 + lane() / 4;
      rows[i / 16][i % 16] = in_shared((shared_a & 0x3fff) * 16 + row * 128 + i % 16 * 2);
    }
    const std::uint32_t start = (b & 0x3fff) * 16;
    const std::uint32_t block_bytes = (b >> 16 & 0x3fff) * 16;
    std::fill_n(sums, adds ? 0 : columns / 2, 0.0F);
    for (int i = 0; i < columns / 4; ++i) {
      const int n = i / 2 * 8 + lane() % 4 * 2 + i % 2;
      float* own = sums + i / 2 * 4 + i % 2;
      add_column(rows, own[0], own[2], [&](int k) {
        return in_shared(
            start + (transposed ? n / 64 * block_bytes + k * 128 + n % 64 * 2 : n * 128 + k * 2));
      });
    }
  });
}

}  // namespace emulator
