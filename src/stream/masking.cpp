#include "stream/masking.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "base/strings.h"
#include "models/tensor_names.h"
#include "stream/work.h"

namespace shardpress {
namespace {

constexpr Index kMaskedElements = Index{1} << 20;

struct Count {
  Index values = 0;
  Index zeros = 0;
  /// The first element of the first four columns that are not 2:4; negative if all are.
  Index crowded = -1;

  void add(const Count& other) {
    values += other.values;
    zeros += other.zeros;
    if (crowded < 0) crowded = other.crowded;
  }
};

/// A matrix that will be masked, a run of whole rows at a time.
struct MaskedMatrix {
  Converted dense;
  BitmaskLayout layout;
  std::vector<Range> rows;
  /// For each run of rows, the places of its values among all that are stored.
  std::vector<Range> values;
  Count total;

  [[nodiscard]] MaskedRows encode(Index run) const {
    return layout.encode(dense.data.read_rows(rows[run]));
  }
};

Bytes bytes_of(const std::vector<Index>& integers) {
  const auto bytes = std::as_bytes(std::span(integers));
  return {bytes.begin(), bytes.end()};
}

// A tensor whose elements `pieces[run]` are `pick(run, that run of rows, masked)`.
LazyTensor part_of(const std::shared_ptr<const MaskedMatrix>& matrix, const TensorSpec& spec,
                   std::vector<Range> pieces, const std::function<Bytes(Index, MaskedRows)>& pick) {
  const auto runs = std::make_shared<const std::vector<Range>>(std::move(pieces));
  const Index width = spec.dtype.bits / 8;
  LazyTensor part = matrix->dense.data.derived(spec.dtype, spec.shape, [=](Range wanted) {
    Bytes bytes;
    for (Index run = 0; run < std::ssize(*runs); ++run) {
      const Range all = (*runs)[run];
      const Range own = wanted.overlap(all).shifted(-all.begin).scaled(width);
      if (own.empty()) continue;
      const Bytes made = pick(run, matrix->encode(run));
      if (std::ssize(made) != all.size() * width) {
        throw RunError(matrix->dense.data.file, "changed while it was being read",
                       "run the command again once nothing writes to it");
      }
      bytes.insert(bytes.end(), made.begin() + own.begin, made.begin() + own.end);
    }
    return bytes;
  });
  part.pieces = runs;
  return part;
}

void add_parts(const std::shared_ptr<const MaskedMatrix>& matrix, std::vector<Converted>& tensors) {
  const BitmaskLayout& layout = matrix->layout;
  const auto add = [&](const TensorSpec& spec, const std::vector<Range>& pieces, const auto& pick) {
    tensors.push_back({spec.name, part_of(matrix, spec, pieces, pick), matrix->dense.logical});
  };
  std::vector<Range> mask_bytes = matrix->rows;
  for (Range& run : mask_bytes) run = run.scaled(layout.mask().shape[1]);
  add(layout.values(matrix->total.values), matrix->values,
      [](Index /*run*/, MaskedRows rows) { return std::move(rows.values); });
  add(layout.mask(), mask_bytes,
      [](Index /*run*/, MaskedRows rows) { return std::move(rows.mask); });
  const TensorSpec shape = layout.shape();
  tensors.push_back({shape.name,
                     holding(shape.dtype, shape.shape, bytes_of(matrix->dense.data.shape)),
                     matrix->dense.logical});
  if (const std::optional<TensorSpec> offsets = layout.row_offsets()) {
    add(*offsets, matrix->rows, [matrix](Index run, MaskedRows rows) {
      Index offset = matrix->values[run].begin;
      for (Index& count : rows.counts) count = std::exchange(offset, offset + count);
      return bytes_of(rows.counts);
    });
  }
}

std::string leave_out(const std::string& module) {
  return "leave such layers unmasked, as with --ignore " + module;
}

void check_maskable(const Converted& tensor, BitmaskFormat format, const std::string& input) {
  const std::string module = tensor.logical->module();
  if (tensor.logical->quantized && tensor.logical->quantized->packed) {
    throw InputError(input,
                     fmt::format("'{}' is packed ({}), and only floats, INT8 and FP8 can be masked",
                                 module, tensor.logical->storage()),
                     "decompress it first, with --to hf, or " + leave_out(module));
  }
  if (format != BitmaskFormat::kTwoOfFour || tensor.logical->shape[1] % 4 == 0) return;
  throw InputError(
      input,
      fmt::format("'{}' is not 2:4, since it has {} columns", module, tensor.logical->shape[1]),
      "use --to sparse-bitmask, or " + leave_out(module));
}

// Moves the tensors that will be masked out of `tensors`.
std::vector<MaskedMatrix> choose(BitmaskFormat format, const ConvertRequest& request, bool is_model,
                                 std::vector<Converted>& tensors, Log& log) {
  std::vector<ModulePattern> ignore;
  ignore.reserve(request.ignore.size());
  for (const std::string& entry : request.ignore) ignore.emplace_back(entry, "--ignore");
  std::vector<ModulePattern> unused = ignore;
  std::vector<MaskedMatrix> chosen;
  std::erase_if(tensors, [&](const Converted& tensor) {
    const LogicalTensor& logical = *tensor.logical;
    const bool is_layer = request.modules
                              ? request.modules->contains(logical.module())
                              : is_block_linear(logical.name) && tower_of(logical.name).empty();
    if (logical.shape.size() != 2 || logical.elements() == 0 || (is_model && !is_layer))
      return false;
    const auto covers = [&](const ModulePattern& entry) { return entry.matches(logical.module()); };
    std::erase_if(unused, covers);
    if (std::ranges::any_of(ignore, covers)) return false;
    check_maskable(tensor, format, request.input);
    if (!tensor.name.ends_with(kWeightSuffix) || !is_maskable(tensor.data.dtype)) return false;
    const std::string module = tensor.name.substr(0, tensor.name.size() - kWeightSuffix.size());
    const LazyTensor& data = tensor.data;
    chosen.push_back({tensor, {format, module, data.dtype, data.rows(), data.row_size()}});
    for_each_piece({0, data.rows()}, ceil_div(kMaskedElements, data.row_size()),
                   [&](Range rows) { chosen.back().rows.push_back(rows); });
    return true;
  });
  for (const ModulePattern& entry : unused) {
    log.warn("--ignore " + entry.text() + " matches no layer that would be masked");
  }
  if (!chosen.empty()) return chosen;
  throw InputError(request.input,
                   is_model ? "has no linear layer in a numbered block that is left to mask"
                            : "has no matrix of floats, I8 or F8_E4M3 whose name ends in .weight",
                   "use the format hf, or ignore fewer layers");
}

void refuse_crowded(const std::vector<MaskedMatrix>& chosen, const std::string& input) {
  const auto is_crowded = [](const MaskedMatrix& each) { return each.total.crowded >= 0; };
  const auto first = std::ranges::find_if(chosen, is_crowded);
  if (first == chosen.end()) return;
  const LogicalTensor& matrix = *first->dense.logical;
  const Index column = first->total.crowded % matrix.shape[1];
  throw InputError(
      input,
      fmt::format("'{}' is not 2:4: row {} has more than two values in columns {} to {} ({} of {} "
                  "are not 2:4)",
                  matrix.module(), first->total.crowded / matrix.shape[1], column, column + 3,
                  std::ranges::count_if(chosen, is_crowded), counted(std::ssize(chosen), "layer")),
      "prune with --set prune.pattern=2:4, use --to sparse-bitmask, or " +
          leave_out(matrix.module()));
}

}  // namespace

std::string unread_by_loaders(BitmaskFormat format) {
  return fmt::format(
      "current transformers and vLLM do not read {}; compressed-tensors 0.14 is the last that does",
      name_of(format));
}

Json mask_linear_layers(const HostContext& context, BitmaskFormat format,
                        const ConvertRequest& request, const LogicalCheckpoint& source,
                        std::vector<Converted>& tensors) {
  std::vector<MaskedMatrix> chosen = context.cluster.agreed([&] {
    return choose(format, request, source.checkpoint().has_config(), tensors, context.log);
  });
  if (!request.modules) {
    context.log.warn(unread_by_loaders(format) + ", and `shardpress convert` turns it back");
  }

  std::vector<std::pair<MaskedMatrix*, Index>> runs;
  std::vector<Index> sizes;
  for (MaskedMatrix& matrix : chosen) {
    for (Index run = 0; run < std::ssize(matrix.rows); ++run) {
      runs.emplace_back(&matrix, run);
      sizes.push_back(matrix.rows[run].size() * matrix.layout.columns);
    }
  }
  const std::vector<Count> counts = share_out(context, "counting zeros", sizes, [&](Index i) {
    const auto [matrix, run] = runs[i];
    const MaskedRows rows = matrix->encode(run);
    const Index first = matrix->rows[run].begin * matrix->layout.columns;
    return Count{std::reduce(rows.counts.begin(), rows.counts.end()), rows.zeros,
                 rows.crowded ? first + *rows.crowded : -1};
  });
  for (std::size_t i = 0; i < runs.size(); ++i) {
    MaskedMatrix& matrix = *runs[i].first;
    matrix.values.push_back(Range{0, counts[i].values}.shifted(matrix.total.values));
    matrix.total.add(counts[i]);
  }
  context.cluster.together([&] { refuse_crowded(chosen, request.input); });

  std::vector<std::string> modules;
  Index zeros = 0;
  Index elements = 0;
  for (MaskedMatrix& matrix : chosen) {
    modules.push_back(matrix.layout.module);
    zeros += matrix.total.zeros;
    elements += matrix.dense.data.elements();
    add_parts(std::make_shared<const MaskedMatrix>(std::move(matrix)), tensors);
  }
  return {{"format", name_of(format)},
          {"sparsity_structure", format == BitmaskFormat::kTwoOfFour ? "2:4" : "unstructured"},
          {"global_sparsity", static_cast<double>(zeros) / static_cast<double>(elements)},
          {"targets", modules},
          {"ignore", Json::array()}};
}

}  // namespace shardpress
