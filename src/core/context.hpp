#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/backend.hpp"
#include "core/settings.hpp"

namespace fp8rt {

class Context;

/// Device memory that the library owns. It keeps its context alive.
class Allocation : public Pinned {
 public:
  Allocation(std::shared_ptr<Context> context, u64 bytes);
  ~Allocation() override;

  Address address() const { return address_; }
  Address end() const { return address_ + bytes_; }

  /// For memory that holds addresses: whoever keeps this alive keeps what they lead to.
  void keep(std::shared_ptr<const Allocation> other) { kept_.push_back(std::move(other)); }

 private:
  std::shared_ptr<Context> context_;
  u64 bytes_;
  Address address_;
  std::vector<std::shared_ptr<const Allocation>> kept_;
};

class Context : public std::enable_shared_from_this<Context> {
 public:
  Context(Settings settings, std::unique_ptr<Backend> backend)
      : settings_(std::move(settings)), backend_(std::move(backend)) {}

  const Settings& settings() const { return settings_; }
  Backend& backend() const { return *backend_; }
  bool is_offline() const { return !settings_.offline_architecture.empty(); }

  std::shared_ptr<Allocation> allocate(u64 bytes);

  /// The allocation that holds `address`, or null. A caller may wrap owned memory by its address or
  /// use it as a workspace, so a handle alone does not tell what a graph must keep.
  std::shared_ptr<const Allocation> owner_of(Address address) const;

  /// That of the delayed scaler's state at `state`, which lasts while anything holds it.
  std::shared_ptr<ScaleAge> age_at(Address state);
  void forget_age(Address state) noexcept;

 private:
  friend class Allocation;

  Settings settings_;
  std::unique_ptr<Backend> backend_;
  mutable std::mutex mutex_;
  std::map<Address, std::weak_ptr<const Allocation>> allocations_;
  std::map<Address, std::weak_ptr<ScaleAge>> ages_;
};

}  // namespace fp8rt
