#include "data/samples/hdf5_ids.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <limits>

#include "base/error.h"
#include "base/strings.h"
#include "io/hdf5.h"

namespace shardpress {
namespace {

// How many ids are read at a time: usually, and at most to finish a band of compressed chunks.
constexpr Index kPieceIds = Index{1} << 20;
constexpr Index kMostPieceIds = Index{1} << 23;
// Variable-length rows read at a time: few, because their lengths are not known beforehand.
constexpr Index kPieceLists = 32;

constexpr const char* kIdsName = "input_ids";
constexpr const char* kMaskName = "attention_mask";
constexpr const char* kIdsForm =
    "save the token ids as integers in a dataset `input_ids` at the file's root, with one row for "
    "each sample or as one flat stream";

std::string list_of(const std::vector<Hdf5Entry>& entries) {
  constexpr Index kMostEntries = 8;
  if (entries.empty()) return "no datasets";
  std::vector<std::string> parts;
  for (const Hdf5Entry& entry : entries) {
    if (std::ssize(parts) == kMostEntries) {
      parts.push_back(fmt::format("and {} more", std::ssize(entries) - kMostEntries));
      break;
    }
    parts.push_back(fmt::format("`{}` ({})", entry.name, describe(entry.type)));
  }
  return join(parts, ", ");
}

std::string name_of_ids(const Hdf5Reader& file, const Path& path) {
  if (file.contains(kIdsName)) return kIdsName;
  const std::vector<Hdf5Entry> entries = file.datasets();
  const auto could_be_ids = [](const Hdf5Entry& entry) {
    return entry.type.kind == Hdf5Kind::kInteger && Path(entry.name).filename() != kMaskName;
  };
  if (std::ranges::count_if(entries, could_be_ids) == 1) {
    return std::ranges::find_if(entries, could_be_ids)->name;
  }
  throw InputError(path, "has no dataset `input_ids`; it holds " + list_of(entries), kIdsForm);
}

class IdReader {
 public:
  IdReader(const SampleRequest& request, const std::function<void(const IdRun&)>& take)
      : request_(request),
        take_(take),
        file_(request.data),
        ids_(file_.open(name_of_ids(file_, request.data))) {
    check_ids();
    const std::string mask_name = Path(ids_.name()).replace_filename(kMaskName);
    if (!file_.contains(mask_name)) return;
    mask_ = file_.open(mask_name);
    check_mask();
  }

  void read() {
    if (ids_.type().is_list) {
      read_lists();
    } else if (is_stream()) {
      read_long_row(0, ids_.shape()[0], rows_per_piece(1));
    } else if (const Index width = ids_.shape()[1]; width > kPieceIds) {
      for (Index row = 0; row < ids_.shape()[0]; ++row) read_long_row(row, width, kPieceIds);
    } else {
      read_table(width);
    }
  }

 private:
  [[nodiscard]] bool is_stream() const { return !ids_.type().is_list && ids_.shape().size() == 1; }

  [[noreturn]] void refuse(const std::string& cause, const std::string& remedy) const {
    throw InputError(request_.data, cause, remedy);
  }

  [[noreturn]] void refuse_mask(const std::string& cause) const {
    refuse(cause, "give one 0 or 1 for each token id, or remove the mask and any padding");
  }

  static std::string content_of(const Hdf5Dataset& dataset) {
    return fmt::format("`{}` holds {} in the shape [{}]", dataset.name(), describe(dataset.type()),
                       fmt::join(dataset.shape(), ", "));
  }

  void check_ids() const {
    if (ids_.type().kind != Hdf5Kind::kInteger) {
      refuse(content_of(ids_) + ", but token ids are integers", kIdsForm);
    }
    const std::size_t rank = ids_.shape().size();
    if (rank == 0 || rank + (ids_.type().is_list ? 1 : 0) > 2) {
      refuse(content_of(ids_) + ", but token ids have 1 or 2 dimensions", kIdsForm);
    }
  }

  void check_mask() const {
    const auto [kind, is_list, bytes] = mask_->type();
    if (kind == Hdf5Kind::kText || kind == Hdf5Kind::kOther || is_list != ids_.type().is_list ||
        mask_->shape() != ids_.shape()) {
      refuse_mask(content_of(*mask_) + ", but " + content_of(ids_));
    }
  }

  /// Rows to read at a time: whole chunks if they fit, so that none is decompressed twice.
  [[nodiscard]] Index rows_per_piece(Index width) const {
    width = std::max<Index>(width, 1);
    return std::min(round_up(kPieceIds / width, ids_.chunk_rows()), kMostPieceIds / width);
  }

  [[nodiscard]] std::vector<float> read_mask(const std::vector<Range>& part) const {
    return mask_ ? mask_->read<float>(part) : std::vector<float>();
  }

  void read_lists() {
    for_each_piece({0, ids_.shape()[0]}, kPieceLists, [&](Range rows) {
      const auto ids = ids_.read_lists<Index>(rows);
      const auto masks =
          mask_ ? mask_->read_lists<float>(rows) : std::vector<std::vector<float>>(ids.size());
      for (Index i = 0; i < rows.size(); ++i) {
        if (mask_ && masks[i].size() != ids[i].size()) {
          refuse_mask(fmt::format("row {} has {}, but {} in `{}`", rows.begin + i,
                                  counted(std::ssize(ids[i]), "token id"),
                                  counted(std::ssize(masks[i]), "value"), mask_->name()));
        }
        pass_on(ids[i], masks[i], {.row = rows.begin + i}, true);
      }
    });
  }

  void read_table(Index width) {
    for_each_piece({0, ids_.shape()[0]}, rows_per_piece(width), [&](Range rows) {
      const std::vector<Index> ids = ids_.read<Index>({rows, {0, width}});
      const std::vector<float> mask = read_mask({rows, {0, width}});
      for (Index i = 0; i < rows.size(); ++i) {
        pass_on(std::span(ids).subspan(i * width, width),
                std::span(mask).subspan(mask_ ? i * width : 0, mask_ ? width : 0),
                {.row = rows.begin + i}, true);
      }
    });
  }

  void read_long_row(Index row, Index width, Index step) {
    for_each_piece({0, width}, step, [&](Range columns) {
      std::vector<Range> part{columns};
      if (!is_stream()) part.insert(part.begin(), {row, row + 1});
      pass_on(ids_.read<Index>(part), read_mask(part), {row, columns.begin}, columns.end == width);
    });
  }

  struct Place {
    Index row = 0;
    Index column = 0;
  };

  /// Names an element as Python would index it.
  [[nodiscard]] std::string found(const std::string& value, const Hdf5Dataset& dataset,
                                  Place place) const {
    if (is_stream()) return fmt::format("has {} at {}[{}]", value, dataset.name(), place.column);
    return fmt::format("row {0} has {1} at {2}[{0}][{3}]", place.row, value, dataset.name(),
                       place.column);
  }

  [[noreturn]] void refuse_id(Index id, Place place) const {
    const bool is_clamped = id == std::numeric_limits<Index>::max();
    const std::string value = fmt::format("the token id {}{}", id, is_clamped ? " or more" : "");
    refuse(fmt::format("{}, outside the model's vocabulary (0 to {})", found(value, ids_, place),
                       request_.vocabulary - 1),
           id < 0 ? "mark any padding with zeros in a dataset `attention_mask`, and save the ids "
                    "in a type that is wide enough for them"
                  : "make the ids with this model's own tokenizer");
  }

  void pass_on(std::span<const Index> ids, std::span<const float> mask, Place start,
               bool ends_row) {
    kept_.clear();
    for (Index i = 0; i < std::ssize(ids); ++i) {
      const Place place{start.row, start.column + i};
      if (mask_ && mask[i] == 0) continue;
      if (mask_ && mask[i] != 1) refuse_mask(found(fmt::to_string(mask[i]), *mask_, place));
      if (ids[i] < 0 || ids[i] >= request_.vocabulary) refuse_id(ids[i], place);
      kept_.push_back(static_cast<TokenId>(ids[i]));
    }
    take_({.ids = kept_,
           .ends_row = ends_row,
           .is_stream = is_stream(),
           .had_mask = mask_.has_value()});
  }

  const SampleRequest& request_;
  const std::function<void(const IdRun&)>& take_;
  Hdf5Reader file_;
  Hdf5Dataset ids_;
  std::optional<Hdf5Dataset> mask_;
  Sample kept_;
};

}  // namespace

void read_hdf5_ids(const SampleRequest& request, const std::function<void(const IdRun&)>& take) {
  IdReader(request, take).read();
}

}  // namespace shardpress
