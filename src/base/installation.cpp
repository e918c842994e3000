#include "base/installation.h"

#include <dlfcn.h>
#include <link.h>

namespace shardpress {

Path installed_file(const Path& relative) {
  Dl_info symbol{};
  void* object = nullptr;
  ::dladdr1(reinterpret_cast<void*>(&installed_file), &symbol, &object, RTLD_DL_LINKMAP);
  const std::string_view library = object == nullptr ? "" : static_cast<link_map*>(object)->l_name;
  const Path own = library.empty() ? std::filesystem::read_symlink("/proc/self/exe")
                                   : std::filesystem::weakly_canonical(library);
  return own.parent_path().parent_path() / relative;
}

}  // namespace shardpress
