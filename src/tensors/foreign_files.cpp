#include "tensors/foreign_files.h"

#include "base/error.h"
#include "io/mindspore_file.h"
#include "io/pdparams_file.h"
#include "io/torch_file.h"

namespace shardpress {
namespace {

std::optional<std::vector<FoundTensor>> find_tensors(const InputFile& file,
                                                     std::vector<std::string>& notes) {
  const std::string start = file.first_bytes();
  const Path extension = file.path().extension();
  const bool is_safetensors = start.size() > 8 && start[7] == '\0' && start[8] == '{';
  if (is_safetensors || is_placeholder(start)) return std::nullopt;
  if (start.starts_with("GGUF")) {
    throw InputError(file.path(), "is a GGUF file under another format's name",
                     "give that file itself as the model");
  }
  if (is_torch_file(start)) return read_torch_file(file, notes);
  if (extension == ".pdparams") return read_pdparams_file(file);
  if (extension == ".ckpt") return read_mindspore_file(file);
  if (extension != ".bin" && extension != ".pt" && extension != ".pth") return std::nullopt;
  throw InputError(file.path(), "is encrypted, damaged, or not a file of torch.save",
                   kGetFileAgain);
}

Bytes from_latin1(const Bytes& text, Index bytes) {
  Bytes decoded;
  decoded.reserve(bytes);
  std::byte lead{};
  for (const std::byte each : text) {
    if ((each >> 6) != std::byte{2}) {
      decoded.push_back(lead = each);
    } else if (!decoded.empty()) {
      decoded.back() = lead << 6 | (each & std::byte{0x3F});
    }
  }
  decoded.resize(bytes);
  return decoded;
}

Bytes read_runs(const InputFile& file, const std::vector<FileRun>& runs, Range wanted) {
  Bytes bytes(wanted.size());
  for (const FileRun& run : runs) {
    const Range own = wanted.overlap({0, run.bytes});
    if (!own.empty()) {
      const std::span into = std::span(bytes).subspan(own.begin - wanted.begin, own.size());
      if (run.bytes == run.stored.size()) {
        file.read(run.stored.begin + own.begin, into);
      } else {
        Bytes text(run.stored.size());
        file.read(run.stored.begin, text);
        std::memcpy(into.data(), &from_latin1(text, run.bytes)[own.begin], into.size());
      }
    }
    wanted = wanted.shifted(-run.bytes);
  }
  return bytes;
}

Index place_of(Index element, const FoundTensor& view) {
  Index place = 0;
  for (std::size_t i = view.shape.size(); i-- > 0; element /= view.shape[i])
    place += element % view.shape[i] * view.strides[i];
  return place;
}

// Halves the work until what lies between its places is little enough to be read whole.
void gather(const LazyTensor& storage, std::span<const Index> places, std::byte* into) {
  constexpr Index kMostBytes = Index{16} << 20;
  const Index width = storage.dtype.bits / 8;
  const auto [first, last] = std::ranges::minmax(places);
  if ((last - first) * width > kMostBytes) {
    const std::size_t half = places.size() / 2;
    gather(storage, places.first(half), into);
    return gather(storage, places.subspan(half), into + half * width);
  }
  const Bytes bytes = storage.read({first, last + 1});
  for (const Index place : places) into = std::copy_n(&bytes[(place - first) * width], width, into);
}

LazyTensor view_of(const FoundTensor& found, const Path& path,
                   const std::shared_ptr<LastOpenFile>& files) {
  const Index width = found.dtype.bits / 8;
  LazyTensor storage(found.dtype, found.shape, path, [=, runs = found.runs](Range range) {
    return read_runs(*files->open(path), runs, range.scaled(width));
  });
  if (found.strides.empty()) return storage;
  if (found.shape.size() == 2 && found.strides == std::vector<Index>{1, found.shape[0]})
    return transposed(reshaped(storage, {found.shape[1], found.shape[0]}));
  LazyTensor view = storage.derived(found.dtype, found.shape, [=](Range range) {
    constexpr Index kAtOnce = Index{1} << 20;
    Bytes bytes(range.size() * width);
    for_each_piece(range, kAtOnce, [&](Range piece) {
      std::vector<Index> places(piece.size());
      for (Index i = 0; i < piece.size(); ++i) places[i] = place_of(piece.begin + i, found);
      gather(storage, places, &bytes[(piece.begin - range.begin) * width]);
    });
    return bytes;
  });
  view.transposes = true;
  return view;
}

}  // namespace

std::shared_ptr<const InputFile> LastOpenFile::open(const Path& path) {
  const std::scoped_lock lock(mutex_);
  if (!file_ || file_->path().native() != path.native())
    file_ = std::make_shared<const InputFile>(path);
  return file_;
}

std::optional<NamedTensors> read_foreign_file(const InputFile& file,
                                              const std::shared_ptr<LastOpenFile>& files,
                                              std::vector<std::string>& notes) {
  const std::optional<std::vector<FoundTensor>> found = find_tensors(file, notes);
  if (!found) return std::nullopt;
  NamedTensors tensors;
  for (const FoundTensor& each : *found)
    tensors.emplace_back(each.name, view_of(each, file.path(), files));
  return tensors;
}

}  // namespace shardpress
