// Graphs that fp8rt records, and events, whose meaning depends on them. A stream may be used
// through several contexts, so the recordings under way are known to the whole process.
#pragma once

#include <memory>

#include "gpu/driver.hpp"

namespace fp8rt::gpu {

std::unique_ptr<Event> make_event(std::shared_ptr<Driver> driver);

std::unique_ptr<Graph> begin_recording(std::shared_ptr<Driver> driver, Stream stream);

/// The graph of ours that is recording `stream`, or a stream that it was forked from; or null.
Graph* find_recording(const Driver& driver, Stream stream);

/// Abandons the recording that began on `stream`, if one of ours did.
void abandon_recording(Stream stream) noexcept;

}  // namespace fp8rt::gpu
