#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/file.h"
#include "base/installation.h"
#include "base/log.h"
#include "base/range.h"

namespace shardpress {

using TokenId = std::int32_t;
using Sample = std::vector<TokenId>;

enum class Purpose {
  /// A seeded choice among the data's samples, each cut to the length.
  kCalibration,
  /// Consecutive windows from the start of the data.
  kEvaluation,
};

struct SampleRequest {
  /// A file, or a folder of them.
  Path data;
  /// The model's folder. Its tokenizer files are opened only if the data holds text.
  Path model;
  Purpose purpose = Purpose::kCalibration;
  /// The most samples to return; all of them if absent.
  std::optional<Index> count;
  Index length = 0;
  std::uint64_t seed = 0;
  Index vocabulary = 0;
  /// Whether each window of plain text begins with the start token, and not only the first.
  bool starts_every_window = false;
  /// The script that reads tables and applies chat templates. If empty, such data is refused.
  Path helper = installed_file("bin/shardpress-ids");
  /// Hears of the choices that reading makes, unless it is null.
  Log* log = nullptr;
};

struct Samples {
  /// The chosen samples in file order. None is empty, or longer than the requested length.
  std::vector<Sample> rows;
  /// How many of the last rows the model writes itself. They are zeros until it has.
  Index generated = 0;
  /// Usable samples in the data, chosen or not. Evaluation may stop counting once it has enough.
  Index available = 0;
  /// Chosen samples that were shortened.
  Index cut = 0;
  /// Samples left out for having too few tokens.
  Index dropped = 0;
  /// The tokenizer has a start token, and no row begins with it. Never set for token ids.
  bool lack_start_token = false;
  /// An estimate of the bytes of memory that reading and tokenizing took.
  Index reading_bytes = 0;

  /// The rows that come from files.
  [[nodiscard]] std::span<const Sample> read_rows() const {
    return std::span(rows).first(rows.size() - generated);
  }
};

/// Reads plain text, rows of JSON or of a table, or token ids in HDF5. The result depends on the
/// request alone. Throws `InputError`, also if no sample is usable.
[[nodiscard]] Samples read_samples(const SampleRequest& request);

}  // namespace shardpress
