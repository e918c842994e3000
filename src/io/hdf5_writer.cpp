#include <fmt/format.h>

#include <stdexcept>

#include "base/error.h"
#include "io/hdf5_library.h"
#include "io/shape.h"

namespace shardpress {
namespace {

// A chunk has one checksum, and passes through memory whole.
constexpr Index kChunkBytes = Index{4} << 20;

/// Turns the library's failures into errors that say what was being done.
class WriteAttempt {
 public:
  WriteAttempt(const Path& path, std::string action) : path_(path), action_(std::move(action)) {}

  template <class Result>
  Result check(Result result) const {
    if (result >= 0) return result;
    const int number = last_hdf5_failure().number;
    if (number != 0) fail_to_write(path_, action_, number);
    throw RunError(path_, "cannot " + action_,
                   "check the free memory and the file system, then run the job again");
  }

  [[nodiscard]] Hdf5Handle own(hid_t id) const { return Hdf5Handle(check(id)); }

  /// The properties with which to create an object that has no timestamps.
  [[nodiscard]] Hdf5Handle timeless(hid_t kind) const {
    Hdf5Handle properties = own(H5Pcreate(kind));
    check(H5Pset_obj_track_times(properties.get(), false));
    return properties;
  }

 private:
  Hdf5Lock lock_;
  const Path& path_;
  std::string action_;
};

void set_root_attribute(const WriteAttempt& attempt, hid_t file, const std::string& name,
                        hid_t type, const void* value) {
  if (attempt.check(H5Aexists(file, name.c_str())) > 0) {
    attempt.check(H5Adelete(file, name.c_str()));
  }
  const Hdf5Handle space = attempt.own(H5Screate(H5S_SCALAR));
  const Hdf5Handle attribute =
      attempt.own(H5Acreate2(file, name.c_str(), type, space.get(), H5P_DEFAULT, H5P_DEFAULT));
  attempt.check(H5Awrite(attribute.get(), type, value));
}

// The library can create a name's parent groups itself, but then gives them timestamps.
void create_groups_above(const WriteAttempt& attempt, hid_t file, const std::string& name) {
  const std::vector<std::string> parts = hdf5_name_parts(name);
  std::string group;
  for (std::size_t i = 0; i + 1 < parts.size(); ++i) {
    group += "/" + parts[i];
    if (attempt.check(H5Lexists(file, group.c_str(), H5P_DEFAULT)) > 0) continue;
    const Hdf5Handle creation = attempt.timeless(H5P_GROUP_CREATE);
    const Hdf5Handle created =
        attempt.own(H5Gcreate2(file, group.c_str(), H5P_DEFAULT, creation.get(), H5P_DEFAULT));
  }
}

/// The shape of contiguous chunks. They divide the values evenly, since the last is stored padded.
std::vector<hsize_t> chunk_shape(const std::vector<Index>& shape, Index capacity) {
  std::vector<hsize_t> chunk(shape.size());
  for (std::size_t i = shape.size(); i-- > 0;) {
    chunk[i] = ceil_div(shape[i], ceil_div(shape[i], capacity));
    capacity = std::max<Index>(capacity / shape[i], 1);
  }
  return chunk;
}

}  // namespace

Hdf5Writer::Hdf5Writer(const Path& path) : path_(path), temporary_(incomplete_path(path)) {
  const WriteAttempt attempt(path_, "create");
  const Hdf5Handle creation = attempt.timeless(H5P_FILE_CREATE);
  const Hdf5Handle access = hdf5_file_access();
  // The first format in which the index of a dataset's chunks has checksums too.
  attempt.check(H5Pset_libver_bounds(access.get(), H5F_LIBVER_V110, H5F_LIBVER_V110));
  // Cached chunks would be written as their dataset closes, and the library cannot survive a
  // failure there.
  attempt.check(H5Pset_cache(access.get(), 0, 0, 0, 1.0));
  file_ = attempt.own(H5Fcreate(temporary_.c_str(), H5F_ACC_TRUNC, creation.get(), access.get()));
}

Hdf5Writer::~Hdf5Writer() {
  if (file_.get() < 0) return;
  file_ = Hdf5Handle();
  std::error_code ignored;
  std::filesystem::remove(temporary_, ignored);
}

void Hdf5Writer::set_attribute(const std::string& name, const std::string& value) {
  if (value.find('\0') != std::string::npos) {
    throw std::invalid_argument(fmt::format("the attribute `{}` has a NUL byte", name));
  }
  const WriteAttempt attempt(path_, fmt::format("write the attribute `{}`", name));
  // Text of variable length is kept outside the object's header, and so can exceed 64 KB.
  const Hdf5Handle type = attempt.own(H5Tcopy(H5T_C_S1));
  attempt.check(H5Tset_size(type.get(), H5T_VARIABLE));
  attempt.check(H5Tset_cset(type.get(), H5T_CSET_UTF8));
  const char* const text = value.c_str();
  set_root_attribute(attempt, file_.get(), name, type.get(), static_cast<const void*>(&text));
}

void Hdf5Writer::set_attribute(const std::string& name, Index value) {
  const WriteAttempt attempt(path_, fmt::format("write the attribute `{}`", name));
  set_root_attribute(attempt, file_.get(), name, hdf5_type_of<Index>(), &value);
}

template <class T>
void Hdf5Writer::write(const std::string& name, const std::vector<Index>& shape,
                       std::span<const T> values) {
  if (elements_of(shape) != std::ssize(values)) {
    throw std::invalid_argument(fmt::format("the values of `{}` do not fit its shape", name));
  }
  const WriteAttempt attempt(path_, fmt::format("write `{}`", name));
  create_groups_above(attempt, file_.get(), name);

  const int rank = static_cast<int>(shape.size());
  const Hdf5Handle creation = attempt.timeless(H5P_DATASET_CREATE);
  if (shape.empty()) {
    // A scalar cannot have chunks, so it goes under the checksum of its header.
    attempt.check(H5Pset_layout(creation.get(), H5D_COMPACT));
  } else if (!values.empty()) {
    const std::vector<hsize_t> chunk = chunk_shape(shape, kChunkBytes / Index{sizeof(T)});
    attempt.check(H5Pset_chunk(creation.get(), rank, chunk.data()));
    attempt.check(H5Pset_fletcher32(creation.get()));
  }
  const std::vector<hsize_t> sizes(shape.begin(), shape.end());
  const Hdf5Handle space = attempt.own(H5Screate_simple(rank, sizes.data(), nullptr));
  const hid_t type = hdf5_type_of<T>();
  Hdf5Handle dataset = attempt.own(H5Dcreate2(file_.get(), name.c_str(), type, space.get(),
                                              H5P_DEFAULT, creation.get(), H5P_DEFAULT));
  if (!values.empty()) {
    attempt.check(H5Dwrite(dataset.get(), type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
  }
  attempt.check(H5Dclose(dataset.release()));
}

template void Hdf5Writer::write(const std::string&, const std::vector<Index>&,
                                std::span<const float>);
template void Hdf5Writer::write(const std::string&, const std::vector<Index>&,
                                std::span<const double>);
template void Hdf5Writer::write(const std::string&, const std::vector<Index>&,
                                std::span<const std::uint8_t>);

FileRecord Hdf5Writer::commit() {
  {
    const WriteAttempt attempt(path_, "flush");
    attempt.check(H5Fflush(file_.get(), H5F_SCOPE_LOCAL));
    attempt.check(H5Fclose(file_.release()));
  }
  return commit_incomplete(path_);
}

}  // namespace shardpress
