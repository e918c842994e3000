#include <fmt/format.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "base/error.h"
#include "base/limits.h"
#include "io/hdf5_library.h"
#include "io/shape.h"

namespace shardpress {
namespace {

constexpr const char* kWrongFile = "check that it is the right file, or make it again";
constexpr const char* kSelfContained = "copy the data itself into the file";

/// Turns the library's failures into errors that say what was being read.
class ReadAttempt {
 public:
  ReadAttempt(const Path& path, std::string subject) : path_(path), subject_(std::move(subject)) {}

  [[noreturn]] void refuse(std::string_view cause, const std::string& remedy) const {
    throw InputError(path_, fmt::format("{} {}", subject_, cause), remedy);
  }

  template <class Result>
  Result check(Result result) const {
    if (result >= 0) return result;
    const Hdf5Failure failure = last_hdf5_failure();
    if (failure.number != 0) {
      throw RunError(path_,
                     fmt::format("cannot read {}: {}", subject_, describe_errno(failure.number)),
                     "check the file and its file system, then run the job again");
    }
    if (failure.is_truncated) throw InputError(path_, "is truncated", "copy or make it again");
    refuse(fmt::format("is damaged, unfinished, or in a format newer than HDF5 {}.{}",
                       H5_VERS_MAJOR, H5_VERS_MINOR),
           "copy or make the file again; if h5py makes it, leave out `libver` and close the file");
  }

  [[nodiscard]] Hdf5Handle own(hid_t id) const { return Hdf5Handle(check(id)); }

 private:
  Hdf5Lock lock_;
  const Path& path_;
  std::string subject_;
};

// The library allocates values of variable length with `malloc`.
struct Free {
  void operator()(void* memory) const noexcept { std::free(memory); }
};

std::string quote(const std::string& name) { return fmt::format("`{}`", name); }

herr_t stop_at_external_link(const char*, const char*, const char*, const char*, unsigned*, hid_t,
                             void* is_external) {
  *static_cast<bool*>(is_external) = true;
  return -1;
}

std::optional<Hdf5Handle> find_object(const ReadAttempt& attempt, hid_t file,
                                      const std::string& name) {
  bool is_external = false;
  const Hdf5Handle access = attempt.own(H5Pcreate(H5P_LINK_ACCESS));
  attempt.check(H5Pset_elink_cb(access.get(), stop_at_external_link, &is_external));
  // Step by step, because the library reports a missing group as it does a damaged one.
  Hdf5Handle object = attempt.own(H5Oopen(file, "/", access.get()));
  for (const std::string& part : hdf5_name_parts(name)) {
    if (H5Iget_type(object.get()) != H5I_GROUP ||
        attempt.check(H5Lexists(object.get(), part.c_str(), access.get())) == 0) {
      return std::nullopt;
    }
    const hid_t next = H5Oopen(object.get(), part.c_str(), access.get());
    if (is_external) attempt.refuse("is a link to another file", kSelfContained);
    object = attempt.own(next);
  }
  return object;
}

/// The attribute, if there is one. It must be a single value of this class.
std::optional<Hdf5Handle> find_attribute(const ReadAttempt& attempt, hid_t file,
                                         const std::string& name, H5T_class_t type_class) {
  if (attempt.check(H5Aexists(file, name.c_str())) == 0) return std::nullopt;
  Hdf5Handle attribute = attempt.own(H5Aopen(file, name.c_str(), H5P_DEFAULT));
  const Hdf5Handle type = attempt.own(H5Aget_type(attribute.get()));
  const Hdf5Handle space = attempt.own(H5Aget_space(attribute.get()));
  if (H5Tget_class(type.get()) != type_class || H5Sget_simple_extent_npoints(space.get()) != 1) {
    attempt.refuse(type_class == H5T_STRING ? "is not one string" : "is not one integer",
                   kWrongFile);
  }
  return attribute;
}

Hdf5Kind kind_of(hid_t type) {
  switch (H5Tget_class(type)) {
    case H5T_INTEGER:
      return Hdf5Kind::kInteger;
    case H5T_FLOAT:
      return Hdf5Kind::kFloat;
    case H5T_STRING:
      return Hdf5Kind::kText;
    case H5T_ENUM:
      // HDF5 has no booleans; h5py stores them as FALSE and TRUE.
      return H5Tget_nmembers(type) == 2 ? Hdf5Kind::kBoolean : Hdf5Kind::kOther;
    default:
      return Hdf5Kind::kOther;
  }
}

Hdf5Type type_of(const ReadAttempt& attempt, hid_t dataset) {
  const Hdf5Handle type = attempt.own(H5Dget_type(dataset));
  if (H5Tget_class(type.get()) != H5T_VLEN)
    return {.kind = kind_of(type.get()), .bytes = static_cast<Index>(H5Tget_size(type.get()))};
  return {.kind = kind_of(attempt.own(H5Tget_super(type.get())).get()), .is_list = true};
}

void check_filters(const ReadAttempt& attempt, hid_t creation) {
  const int count = attempt.check(H5Pget_nfilters(creation));
  for (int i = 0; i < count; ++i) {
    std::array<char, 32> name{};
    const H5Z_filter_t filter = attempt.check(H5Pget_filter2(
        creation, i, nullptr, nullptr, nullptr, name.size() - 1, name.data(), nullptr));
    if (H5Zfilter_avail(filter) > 0) continue;
    // Some filters follow their name with a web address.
    const std::string_view text = name.data();
    const std::string_view label = text.substr(0, text.find_first_of(";:"));
    attempt.refuse(fmt::format("is compressed with the filter {}, which this HDF5 library lacks",
                               label.empty() ? std::to_string(filter) : label),
                   R"(save it with compression="gzip", or with none)");
  }
}

herr_t note_hard_link(hid_t /*group*/, const char* name, const H5L_info_t* link, void* names) {
  if (link->type == H5L_TYPE_HARD) {
    static_cast<std::vector<std::string>*>(names)->emplace_back(name);
  }
  return 0;
}

}  // namespace

std::string describe(Hdf5Type type) {
  constexpr std::array kNames{"integers", "booleans", "floating-point numbers", "strings",
                              "records or other objects"};
  return std::string(type.is_list ? "lists of " : "") + kNames[static_cast<int>(type.kind)];
}

Hdf5Dataset::Hdf5Dataset(Path path, std::string name, Hdf5Handle dataset)
    : path_(std::move(path)), name_(std::move(name)), dataset_(std::move(dataset)) {
  const ReadAttempt attempt(path_, quote(name_));
  const Hdf5Handle creation = attempt.own(H5Dget_create_plist(dataset_.get()));
  const H5D_layout_t layout = attempt.check(H5Pget_layout(creation.get()));
  // This comes first, since even the shape of a virtual dataset can be taken from its sources.
  if (layout == H5D_VIRTUAL || attempt.check(H5Pget_external_count(creation.get())) > 0) {
    attempt.refuse("is virtual or stored in other files", kSelfContained);
  }
  check_filters(attempt, creation.get());
  type_ = type_of(attempt, dataset_.get());

  const Hdf5Handle space = attempt.own(H5Dget_space(dataset_.get()));
  if (H5Sget_simple_extent_type(space.get()) == H5S_NULL) attempt.refuse("is empty", kWrongFile);
  std::array<hsize_t, H5S_MAX_RANK> sizes{};
  const int rank = attempt.check(H5Sget_simple_extent_dims(space.get(), sizes.data(), nullptr));
  shape_.assign(sizes.begin(), sizes.begin() + rank);
  if (span_of(shape_) > limits::kElements) {
    refuse_excess(path_, quote(name_), limits::kElements, "elements", kWrongFile);
  }
  if (layout == H5D_CHUNKED) {
    attempt.check(H5Pget_chunk(creation.get(), H5S_MAX_RANK, sizes.data()));
    chunk_rows_ = std::max<Index>(static_cast<Index>(sizes[0]), 1);
  }
}

void Hdf5Dataset::read_into(const std::vector<Range>& part, hid_t type, void* values) const {
  std::vector<hsize_t> starts;
  std::vector<hsize_t> sizes;
  for (const Range range : part) {
    if (range.empty()) return;
    starts.push_back(range.begin);
    sizes.push_back(range.size());
  }
  const ReadAttempt attempt(path_, quote(name_));
  const Hdf5Handle from = attempt.own(H5Dget_space(dataset_.get()));
  attempt.check(H5Sselect_hyperslab(from.get(), H5S_SELECT_SET, starts.data(), nullptr,
                                    sizes.data(), nullptr));
  const Hdf5Handle into =
      attempt.own(H5Screate_simple(static_cast<int>(sizes.size()), sizes.data(), nullptr));
  attempt.check(H5Dread(dataset_.get(), type, into.get(), from.get(), H5P_DEFAULT, values));
}

template <class T>
std::vector<T> Hdf5Dataset::read(const std::vector<Range>& part) const {
  const Hdf5Lock lock;
  Index count = 1;
  for (const Range range : part) count *= range.size();
  std::vector<T> values(count);
  read_into(part, hdf5_type_of<T>(), values.data());
  return values;
}

template <class T>
std::vector<std::vector<T>> Hdf5Dataset::read_lists(Range rows) const {
  const ReadAttempt attempt(path_, quote(name_));
  const Hdf5Handle type = attempt.own(H5Tvlen_create(hdf5_type_of<T>()));
  std::vector<hvl_t> stored(rows.size());
  read_into({rows}, type.get(), stored.data());
  std::vector<std::vector<T>> lists;
  lists.reserve(stored.size());
  for (const hvl_t& list : stored) {
    const std::unique_ptr<T, Free> values(static_cast<T*>(list.p));
    lists.emplace_back(values.get(), values.get() + list.len);
  }
  return lists;
}

template std::vector<Index> Hdf5Dataset::read(const std::vector<Range>&) const;
template std::vector<float> Hdf5Dataset::read(const std::vector<Range>&) const;
template std::vector<double> Hdf5Dataset::read(const std::vector<Range>&) const;
template std::vector<std::uint8_t> Hdf5Dataset::read(const std::vector<Range>&) const;
template std::vector<std::vector<Index>> Hdf5Dataset::read_lists(Range) const;
template std::vector<std::vector<float>> Hdf5Dataset::read_lists(Range) const;

Hdf5Reader::Hdf5Reader(const Path& path) : path_(path) {
  if (const InputFile file(path_); !is_hdf5(file)) {
    refuse_placeholder(file.first_bytes(), path_);
    throw InputError(path_, "is not an HDF5 file", kWrongFile);
  }
  const ReadAttempt attempt(path_, "its HDF5 header");
  const Hdf5Handle access = hdf5_file_access();
  file_ = attempt.own(H5Fopen(path_.c_str(), H5F_ACC_RDONLY, access.get()));
}

bool Hdf5Reader::contains(const std::string& name) const {
  return find_object(ReadAttempt(path_, quote(name)), file_.get(), name).has_value();
}

std::vector<Hdf5Entry> Hdf5Reader::datasets() const {
  const ReadAttempt listing(path_, "its list of datasets");
  std::vector<std::string> names;
  listing.check(H5Lvisit(file_.get(), H5_INDEX_NAME, H5_ITER_INC, note_hard_link, &names));
  std::vector<Hdf5Entry> entries;
  for (const std::string& name : names) {
    const ReadAttempt attempt(path_, quote(name));
    const auto object = find_object(attempt, file_.get(), name);
    if (!object || H5Iget_type(object->get()) != H5I_DATASET) continue;
    entries.push_back({.name = name, .type = type_of(attempt, object->get())});
  }
  return entries;
}

std::optional<std::string> Hdf5Reader::text_attribute(const std::string& name) const {
  const ReadAttempt attempt(path_, "the attribute " + quote(name));
  const auto attribute = find_attribute(attempt, file_.get(), name, H5T_STRING);
  if (!attribute) return std::nullopt;
  const Hdf5Handle type = attempt.own(H5Aget_type(attribute->get()));
  if (attempt.check(H5Tis_variable_str(type.get())) == 0) {
    std::string padded(H5Tget_size(type.get()), '\0');
    attempt.check(H5Aread(attribute->get(), type.get(), padded.data()));
    return padded.substr(0, padded.find('\0'));
  }
  char* raw = nullptr;
  attempt.check(H5Aread(attribute->get(), type.get(), static_cast<void*>(&raw)));
  const std::unique_ptr<char, Free> text(raw);
  return text ? text.get() : "";
}

std::optional<Index> Hdf5Reader::integer_attribute(const std::string& name) const {
  const ReadAttempt attempt(path_, "the attribute " + quote(name));
  const auto attribute = find_attribute(attempt, file_.get(), name, H5T_INTEGER);
  if (!attribute) return std::nullopt;
  Index value = 0;
  attempt.check(H5Aread(attribute->get(), hdf5_type_of<Index>(), &value));
  return value;
}

Hdf5Dataset Hdf5Reader::open(const std::string& name) const {
  const ReadAttempt attempt(path_, quote(name));
  auto object = find_object(attempt, file_.get(), name);
  if (!object) attempt.refuse("is missing", kWrongFile);
  if (H5Iget_type(object->get()) != H5I_DATASET) attempt.refuse("is not a dataset", kWrongFile);
  return {path_, name, std::move(*object)};
}

std::vector<Index> Hdf5Reader::shape(const std::string& name) const { return open(name).shape(); }

template <class T>
std::vector<T> Hdf5Reader::read(const std::string& name, const std::vector<Index>& shape) const {
  const ReadAttempt attempt(path_, quote(name));
  const Hdf5Dataset dataset = open(name);
  if (dataset.shape() != shape) {
    attempt.refuse(
        "has the shape " + format_shape(dataset.shape()) + ", not " + format_shape(shape),
        kWrongFile);
  }
  const hid_t id = dataset.dataset_.get();
  const Hdf5Handle type = attempt.own(H5Dget_type(id));
  if (H5Tget_class(type.get()) != H5T_FLOAT || H5Tget_size(type.get()) != sizeof(T)) {
    attempt.refuse(fmt::format("does not hold {}-bit floating-point numbers", 8 * sizeof(T)),
                   kWrongFile);
  }
  std::vector<T> values(elements_of(shape));
  if (!values.empty()) {
    attempt.check(H5Dread(id, hdf5_type_of<T>(), H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
  }
  return values;
}

template std::vector<float> Hdf5Reader::read(const std::string&, const std::vector<Index>&) const;
template std::vector<double> Hdf5Reader::read(const std::string&, const std::vector<Index>&) const;

bool is_hdf5(const InputFile& file) {
  constexpr std::string_view kSignature = "\x89HDF\r\n\x1A\n";
  constexpr Index kBytes = std::ssize(kSignature);
  // A block of the user's own, of 512 bytes times a power of two, can come first.
  for (Index at = 0; at + kBytes <= file.size(); at = std::max<Index>(2 * at, 512)) {
    if (file.read_text({at, at + kBytes}) == kSignature) return true;
  }
  return false;
}

}  // namespace shardpress
