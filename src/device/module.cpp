#include "device/module.h"

#include <dlfcn.h>

#include <cstdlib>

#include "base/installation.h"
#include "device/cpu/operations.h"
#include "device/interface_hash.h"

namespace shardpress {
namespace {

Path module_path() {
  if (const char* named = std::getenv("SHARDPRESS_CUDA_MODULE")) {
    return std::filesystem::absolute(named);
  }
  return installed_file("lib/shardpress/libshardpress_cuda.so");
}

}  // namespace

const Module& load_cuda_module() {
  const Path path = module_path();
  if (!std::filesystem::exists(path)) {
    throw InputError(path, "is missing, so this build cannot use a GPU",
                     "build again with the CUDA Toolkit and NCCL installed, or use --device cpu");
  }
  void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw InputError(path, std::string("cannot be loaded: ") + ::dlerror(),
                     "put the CUDA Toolkit's and NCCL's libraries on LD_LIBRARY_PATH, as with "
                     "`module load cuda`, or use --device cpu");
  }
  const auto* module = static_cast<const Module*>(::dlsym(library, "shardpress_module"));
  if (module == nullptr || std::string_view(module->interface) != kInterfaceHash) {
    throw InputError(path, "does not belong to this build of shardpress",
                     "build or install the program and its CUDA module together");
  }
  return *module;
}

std::string describe_device_libraries() {
  const std::string blas = "BLAS: " + cpu::describe_blas() + "\n";
  try {
    return blas + load_cuda_module().describe_libraries();
  } catch (const Error& error) {
    return blas + "CUDA: none, since " + split_message(error.what()).cause + "\nNCCL: none\n";
  }
}

}  // namespace shardpress
