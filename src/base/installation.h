#pragma once

#include "base/file.h"

namespace shardpress {

/// A file of the installation or the build that the running code belongs to, such as "bin/x".
[[nodiscard]] Path installed_file(const Path& relative);

}  // namespace shardpress
