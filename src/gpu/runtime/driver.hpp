// Memory, streams, events and graphs, which work alike in CUDA and HIP. A vendor adds its kernels.
#pragma once

#include <optional>

#include "gpu/runtime/counter_pool.hpp"
#include "gpu/runtime/library.hpp"

namespace fp8rt::gpu::runtime {

inline StreamHandle handle_of(Stream stream) { return reinterpret_cast<StreamHandle>(stream); }

class RuntimeDriver : public Driver {
 public:
  ~RuntimeDriver() override;

  const Device& device() const final { return device_; }
  void check_usable() const final { check_not_forked(); }

  Address allocate(u64 bytes) final;
  void release(Address address) noexcept final;
  Address allocate_scratch(u64 bytes, Stream stream) override;
  void release_scratch(Address address, Stream stream) noexcept override;
  Address allocate_replay_counter(Stream stream) final;
  bool can_reach(Extent extent) const final;

  void copy_to_device(Address to, const void* from, u64 bytes, Stream stream) final;
  void copy_to_host(void* to, Address from, u64 bytes, Stream stream) final;

  Stream create_stream() final;
  void destroy_stream(Stream stream) noexcept final;
  void synchronize(Stream stream) override;
  bool is_default(Stream stream) const final { return stream <= kPerThreadStream; }

  EventHandle create_event() final;
  void destroy_event(EventHandle event) noexcept final;
  void record_event(EventHandle event, Stream stream) final;
  void wait_for_event(EventHandle event, Stream stream) final;
  void synchronize_event(EventHandle event) final;
  double seconds_between(EventHandle start, EventHandle end) final;

  Capture capture_of(Stream stream) const final;
  void begin_capture(Stream stream) final;
  GraphHandle end_capture(Stream stream) final;
  void abandon_capture(Stream stream) noexcept final;
  void launch_graph(GraphHandle graph, Stream stream) final;
  void destroy_graph(GraphHandle graph) noexcept final;

  void with_device(const std::function<void()>& work) const final;

 protected:
  RuntimeDriver(const Library& library, int ordinal, Context context, const Log& log);

  /// Makes the pool for scratch, if the device can have one. `has_pools` is the vendor's number for
  /// that attribute.
  void create_pool(int has_pools);
  /// The scratch that is kept between waits, so that a steady loop never asks the system for more
  /// and one huge call does not starve other allocators for long.
  u64 kept_scratch_bytes() const { return device_.memory_bytes / 64; }

  /// Where the allocation that holds `address` ends, if this GPU's kernels can use it. The GPU is
  /// current.
  virtual std::optional<Address> end_of_reachable_range(Address address) const = 0;
  /// The GPU is current.
  virtual CounterPool& counter_pool() const = 0;

  int ordinal_;
  Context context_;
  Device device_;

 private:
  template <class... Parameters, class... Arguments>
  void call(const char* action, Result (*function)(Parameters...), Arguments... arguments) const;
  template <class... Parameters, class... Arguments>
  void quietly(Result (*function)(Parameters...), Arguments... arguments) const noexcept;

  const Library& library_;
  Pool pool_ = nullptr;
};

}  // namespace fp8rt::gpu::runtime
