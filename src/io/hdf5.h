#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/range.h"

namespace shardpress {

/// Owns one of the HDF5 library's identifiers; a negative one means none.
class Hdf5Handle {
 public:
  explicit Hdf5Handle(std::int64_t id = -1) : id_(id) {}
  Hdf5Handle(Hdf5Handle&& other) noexcept : id_(other.release()) {}
  Hdf5Handle& operator=(Hdf5Handle&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Hdf5Handle();

  [[nodiscard]] std::int64_t get() const { return id_; }
  [[nodiscard]] std::int64_t release() { return std::exchange(id_, -1); }

 private:
  std::int64_t id_;
};

/// An HDF5 file that appears under its name only once it is whole and on disk, replacing any other.
/// The same calls give the same bytes. Throws `RunError`, after which it can only be destroyed.
class Hdf5Writer {
 public:
  explicit Hdf5Writer(const Path& path);
  Hdf5Writer(Hdf5Writer&&) noexcept = default;
  /// Removes what was written, unless it was committed.
  ~Hdf5Writer();

  /// Sets an attribute of the root. Text is UTF-8 of any length, without NUL bytes. HDF5 keeps no
  /// checksum of text, and can crash or hang on damage there; only the `FileRecord` reveals that.
  void set_attribute(const std::string& name, const std::string& value);
  void set_attribute(const std::string& name, Index value);

  /// Adds a dataset, and the groups that each '/' in its name implies.
  /// `T` is `float`, `double` or `std::uint8_t`.
  template <class T>
  void write(const std::string& name, const std::vector<Index>& shape, std::span<const T> values);

  [[nodiscard]] FileRecord commit();

 private:
  Path path_;
  Path temporary_;
  Hdf5Handle file_;
};

enum class Hdf5Kind { kInteger, kBoolean, kFloat, kText, kOther };

/// What each element of a dataset is.
struct Hdf5Type {
  Hdf5Kind kind = Hdf5Kind::kOther;
  /// Whether each element is a variable-length list of values of `kind`.
  bool is_list = false;
  /// Bytes of one element, if it is not a list.
  Index bytes = 0;
};

/// A type's name for messages, such as "integers" or "lists of floating-point numbers".
[[nodiscard]] std::string describe(Hdf5Type type);

struct Hdf5Entry {
  std::string name;
  Hdf5Type type;
};

/// A dataset to be read in parts. Numbers are converted to `T`, which is `Index` or a type that
/// can be written, and clamped to its range.
class Hdf5Dataset {
 public:
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Hdf5Type type() const { return type_; }
  [[nodiscard]] const std::vector<Index>& shape() const { return shape_; }
  /// Rows in one HDF5 chunk. Reading any of them costs as much as reading all.
  [[nodiscard]] Index chunk_rows() const { return chunk_rows_; }

  /// Reads a hyperslab, which `part` gives as one range for each dimension.
  template <class T>
  [[nodiscard]] std::vector<T> read(const std::vector<Range>& part) const;

  /// Reads rows of a one-dimensional dataset of variable-length lists.
  template <class T>
  [[nodiscard]] std::vector<std::vector<T>> read_lists(Range rows) const;

 private:
  friend class Hdf5Reader;
  Hdf5Dataset(Path path, std::string name, Hdf5Handle dataset);

  void read_into(const std::vector<Range>& part, std::int64_t type, void* values) const;

  Path path_;
  std::string name_;
  Hdf5Handle dataset_;
  Hdf5Type type_;
  std::vector<Index> shape_;
  Index chunk_rows_ = 1;
};

/// Reads an HDF5 file without locking it, and refuses whatever would make it open another file.
/// Throws `InputError`, or `RunError` if the file system fails.
class Hdf5Reader {
 public:
  explicit Hdf5Reader(const Path& path);

  /// Whether a dataset or group has this name, at any depth.
  [[nodiscard]] bool contains(const std::string& name) const;
  /// All datasets at any depth, in order of name.
  [[nodiscard]] std::vector<Hdf5Entry> datasets() const;

  /// An attribute of the root. One of another type is an error.
  [[nodiscard]] std::optional<std::string> text_attribute(const std::string& name) const;
  [[nodiscard]] std::optional<Index> integer_attribute(const std::string& name) const;

  [[nodiscard]] Hdf5Dataset open(const std::string& name) const;
  [[nodiscard]] std::vector<Index> shape(const std::string& name) const;

  /// A whole dataset, which must have this shape and be stored as `T`: `float` or `double`.
  template <class T>
  [[nodiscard]] std::vector<T> read(const std::string& name, const std::vector<Index>& shape) const;

 private:
  Path path_;
  Hdf5Handle file_;
};

/// Whether the file has HDF5's signature in one of the places where the format allows it.
[[nodiscard]] bool is_hdf5(const InputFile& file);

}  // namespace shardpress
