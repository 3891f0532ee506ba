#include "backend/gpu/part_copier.h"

#include <algorithm>

namespace moerun::gpu {
namespace {

// Of the host's memory that is taken at once. Pinning it stops the steps for some milliseconds.
constexpr std::int64_t kShelfBytes = 64 << 20;

}  // namespace

PartCopier::PartCopier(std::vector<CacheParts> parts, int on_card, Queue& queue, PinQuota& quota)
    : parts_(std::move(parts)), on_card_(on_card), queue_(queue), quota_(quota) {
  for (CacheParts& each : parts_) {
    each.offset = std::exchange(bytes_, bytes_ + each.part_bytes);
  }
  if (!parts_.empty()) {
    device_parts_ = allocate_on_device(std::ssize(std::as_bytes(std::span(parts_))));
    queue.copy(device_parts_.get(), parts_.data(), std::span(parts_).size_bytes());
  }
}

void PartCopier::copy(int from, int to) {
  if (parts_.empty() || from == to) {
    return;
  }
  queue_.select();
  const bool leaves = to >= on_card_;
  const auto [host, mapped] = on_host(leaves ? to : from);
  if (host == nullptr || mapped != nullptr) {
    constexpr int kBlockBytes = 32 << 10;
    const auto largest = std::ranges::max(parts_, {}, &CacheParts::part_bytes).part_bytes;
    const CopyParts job{reinterpret_cast<const CacheParts*>(device_parts_.get()),
                        {from, leaves ? nullptr : mapped},
                        {to, leaves ? mapped : nullptr}};
    const Blocks blocks{static_cast<int>(ceil_div<std::int64_t>(largest, kBlockBytes)),
                        static_cast<int>(parts_.size())};
    launch_kernel(queue_, job, {blocks, CopyParts::kThreads});
    return;
  }
  for (const CacheParts& each : parts_) {
    std::uint8_t* const card = each.start + (leaves ? from : to) * each.part_bytes;
    queue_.copy(leaves ? host + each.offset : card, leaves ? card : host + each.offset,
                each.part_bytes);
  }
}

std::pair<std::uint8_t*, std::uint8_t*> PartCopier::on_host(int number) {
  if (number < on_card_) {
    return {};
  }
  const std::int64_t of_shelf = std::max<std::int64_t>(kShelfBytes / bytes_, 1);
  const std::size_t index = (number - on_card_) / of_shelf;
  shelves_.resize(std::max(shelves_.size(), index + 1));
  if (!shelves_[index]) {
    ThreadPool alone(1);
    shelves_[index] = std::make_unique<HostMemory>(of_shelf * bytes_, quota_, alone);
  }
  const std::int64_t offset = (number - on_card_) % of_shelf * bytes_;
  const HostMemory& shelf = *shelves_[index];
  return {shelf.data() + offset,
          shelf.on_device() == nullptr ? nullptr : shelf.on_device() + offset};
}

}  // namespace moerun::gpu
