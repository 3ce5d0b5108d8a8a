#include "core/context.hpp"

#include <algorithm>
#include <iterator>

namespace fp8rt {

// Even an empty tensor gets an address of its own, which tells it from a placeholder.
Allocation::Allocation(std::shared_ptr<Context> context, u64 bytes)
    : context_(std::move(context)),
      bytes_(std::max<u64>(bytes, 1)),
      address_(context_->backend().allocate(bytes_)) {}

Allocation::~Allocation() {
  {
    const std::scoped_lock lock(context_->mutex_);
    context_->allocations_.erase(address_);
  }
  context_->backend().release(address_);
}

ScaleAge::~ScaleAge() { context_->forget_age(state_); }

std::shared_ptr<Allocation> Context::allocate(u64 bytes) {
  auto allocation = std::make_shared<Allocation>(shared_from_this(), bytes);
  const std::scoped_lock lock(mutex_);
  allocations_[allocation->address()] = allocation;
  return allocation;
}

std::shared_ptr<const Allocation> Context::owner_of(Address address) const {
  // Declared before the lock, because dropping the last reference takes the lock again.
  std::shared_ptr<const Allocation> nearest;
  const std::scoped_lock lock(mutex_);
  const auto above = allocations_.upper_bound(address);
  if (above != allocations_.begin()) nearest = std::prev(above)->second.lock();
  if (nearest == nullptr || address >= nearest->end()) return nullptr;
  return nearest;
}

std::shared_ptr<ScaleAge> Context::age_at(Address state) {
  auto fresh =
      std::make_shared<ScaleAge>(shared_from_this(), state);  // Dropping it takes the lock.
  const std::scoped_lock lock(mutex_);
  std::weak_ptr<ScaleAge>& known = ages_[state];
  if (auto shared = known.lock()) return shared;
  known = fresh;
  return fresh;
}

void Context::forget_age(Address state) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto found = ages_.find(state);
  if (found != ages_.end() && found->second.expired()) ages_.erase(found);
}

}  // namespace fp8rt
