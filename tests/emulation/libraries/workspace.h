#pragma once

#include <algorithm>
#include <cstring>

#include "emulation/core/allocation.h"
#include "emulation/core/report.h"

namespace emulation {

/// Lends a workspace to the stream's next operation. Faults if another stream may be using it.
inline void use_workspace(Stream& stream, const Region& workspace, Index alignment,
                          std::string_view what) {
  if (workspace.empty()) return;
  use_device_memory(stream, workspace, alignment, what);
  Point& last_use = allocation_near(workspace.start)->workspace_uses[workspace.start];
  if (!stream.follows(last_use)) {
    fault("{} may be in use on stream {} when stream {} needs it", what, last_use.stream->id,
          stream.id);
  }
  last_use = {&stream, stream.end().count + 1};
}

/// Overwrites both ends of a workspace; filling all of it would take longer than most GEMMs.
inline void scribble_on(const Region& workspace) {
  const Index bytes = std::min<Index>(workspace.width, 1024);
  if (bytes == 0) return;
  std::memset(workspace.start, kPoison, bytes);
  std::memset(workspace.start + workspace.width - bytes, kPoison, bytes);
}

}  // namespace emulation
