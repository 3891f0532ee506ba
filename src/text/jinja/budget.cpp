#include "text/jinja/budget.h"

#include "base/fail.h"

namespace moerun::jinja {
namespace {

thread_local Budget* active_budget = nullptr;

}  // namespace

Budget::Budget(std::int64_t max_steps) : max_steps_(max_steps) {
  active_budget = this;
}

Budget::~Budget() {
  active_budget = nullptr;
}

void Budget::spend(std::size_t steps) {
  if (active_budget == nullptr) {
    return;
  }
  active_budget->steps_ += static_cast<std::int64_t>(steps);
  if (active_budget->steps_ > active_budget->max_steps_) {
    fail("the template takes more than {} steps", active_budget->max_steps_);
  }
}

Budget::Allocation::Allocation(std::size_t bytes) : budget_(active_budget) {
  grow(bytes);
}

Budget::Allocation::~Allocation() {
  if (budget_ != nullptr) {
    budget_->memory_bytes_ -= bytes_;
  }
}

void Budget::Allocation::grow(std::size_t bytes) {
  if (budget_ == nullptr) {
    return;
  }
  if (bytes > kMaxMemoryBytes - budget_->memory_bytes_) {
    fail("the template needs more than {} MiB of memory", kMaxMemoryBytes >> 20);
  }
  budget_->memory_bytes_ += bytes;
  bytes_ += bytes;
}

Budget::Descent::Descent() {
  spend(1);
  if (++active_budget->recursion_ > kMaxRecursion) {
    fail("the template recurses more than {} levels deep", kMaxRecursion);
  }
}

Budget::Descent::~Descent() {
  --active_budget->recursion_;
}

}  // namespace moerun::jinja
