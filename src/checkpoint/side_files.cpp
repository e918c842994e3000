#include "checkpoint/side_files.h"

#include <array>
#include <set>

#include "base/dtype.h"
#include "base/strings.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr Index kChunkBytes = Index{4} << 20;
constexpr Index kLargestSmallFile = Index{1} << 20;

constexpr std::array<std::string_view, 13> kWeightExtensions{
    ".safetensors", ".bin", ".pt",      ".pth", ".ckpt",   ".gguf",    ".onnx",
    ".onnx_data",   ".h5",  ".msgpack", ".ot",  ".tflite", ".pdparams"};
constexpr std::array<std::string_view, 5> kWeightStems{"model", "pytorch_model", "tf_model",
                                                       "flax_model", "consolidated"};

// Small files with these endings can be anything, such as a trainer's training_args.bin.
bool holds_weights(const Path& file) {
  const std::string name = file.filename();
  if (name.ends_with(".safetensors") || name.ends_with(".index.json")) return true;
  if (std::ranges::count(kWeightExtensions, file.extension().string()) == 0) return false;
  std::error_code error;
  return std::ranges::any_of(kWeightStems, [&](auto stem) { return name.starts_with(stem); }) ||
         fs::file_size(file, error) > kLargestSmallFile;
}

// Version control, download caches, an earlier run's records, and other checkpoints.
bool is_foreign_folder(const Path& folder) {
  const std::string name = folder.filename();
  return name.starts_with(".") || name == kRunFolder || name == "__pycache__" ||
         name == "lost+found" || fs::exists(folder / kRunFolder) ||
         (fs::exists(folder / kConfigName) &&
          (fs::exists(folder / kSingleFileName) || fs::exists(folder / kIndexName)));
}

void carry(const Path& file, const std::string& name, SideFiles& files) {
  const InputFile input(file);
  if (is_placeholder(input.first_bytes())) files.placeholders.push_back(name);
  files.carried_bytes += input.size();
  files.carried.push_back(name);
}

SideFiles walk(const Checkpoint& source) {
  const Path& folder = source.folder();
  std::set<Path> replaced{kConfigName, kIndexName};
  for (const Path& file : source.files()) replaced.insert(file.lexically_proximate(folder));
  SideFiles files;
  for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
    const std::string name = entry->path().lexically_relative(folder);
    if (replaced.contains(name)) continue;
    std::error_code error;
    if (entry->is_directory(error)) {
      if (!entry->is_symlink() && !is_foreign_folder(entry->path())) continue;
      entry.disable_recursion_pending();
      files.left_behind.push_back(name + "/");
    } else if (holds_weights(entry->path())) {
      files.left_behind.push_back(name);
    } else {
      carry(entry->path(), name, files);
    }
  }
  return files;
}

}  // namespace

SideFiles find_side_files(const Checkpoint& source) {
  try {
    SideFiles files = walk(source);
    for (auto* names : {&files.carried, &files.placeholders, &files.left_behind}) {
      std::ranges::sort(*names);
    }
    return files;
  } catch (const fs::filesystem_error& error) {
    throw InputError(source.folder(),
                     "cannot list it, or a folder inside it: " + error.code().message(),
                     "make it readable, or move that folder out of the model's");
  }
}

void log_side_files(const SideFiles& files, Log& log) {
  if (!files.carried.empty()) {
    log.info("the output will also hold " + counted(std::ssize(files.carried), "other file") +
             " (" + format_bytes(files.carried_bytes) + ")");
  }
  if (!files.left_behind.empty()) {
    log.info("not copying other weights, or hidden and linked folders: " +
             join(files.left_behind, ", "));
  }
  if (!files.placeholders.empty()) {
    log.warn("these are large-file placeholders, and will be in the output too: " +
             join(files.placeholders, ", "));
  }
}

FileRecord copy_side_file(const Path& from, const Path& to) {
  const InputFile input(from);
  fs::create_directories(to.parent_path());
  OutputFile output(to);
  for_each_piece({0, input.size()}, kChunkBytes, [&](Range bytes) {
    Bytes chunk(bytes.size());
    input.read(bytes.begin, chunk);
    output.append(chunk);
  });
  return output.commit();
}

}  // namespace shardpress
