#include "stream/masking.h"

#include <fmt/core.h>

#include <numeric>

#include "base/strings.h"
#include "models/tensor_names.h"
#include "stream/work.h"

namespace shardpress {
namespace {

using enum Converted::Content;

constexpr Index kMaskedElements = Index{1} << 20;

struct Count {
  Index values = 0;
  Index zeros = 0;
  /// As `MaskedRows::crowded`; negative for none.
  Index crowded = -1;

  void add(const Count& other) {
    values += other.values;
    zeros += other.zeros;
    if (crowded < 0) crowded = other.crowded;
  }
};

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

// Gives each tensor that will be masked its layout, and returns those.
std::vector<Converted*> choose(BitmaskFormat format, const ConvertRequest& request, bool is_model,
                               std::vector<Converted>& tensors, Log& log) {
  std::vector<ModulePattern> ignore;
  ignore.reserve(request.ignore.size());
  for (const std::string& entry : request.ignore) ignore.emplace_back(entry, "--ignore");
  std::vector<ModulePattern> unused = ignore;
  std::vector<Converted*> chosen;
  for (Converted& tensor : tensors) {
    const LogicalTensor& logical = *tensor.logical;
    const bool is_layer = request.modules
                              ? request.modules->contains(logical.module())
                              : is_block_linear(logical.name) && tower_of(logical.name).empty();
    if (logical.shape.size() != 2 || logical.elements() == 0 || (is_model && !is_layer)) continue;
    const auto covers = [&](const ModulePattern& entry) { return entry.matches(logical.module()); };
    std::erase_if(unused, covers);
    if (std::ranges::any_of(ignore, covers)) continue;
    check_maskable(tensor, format, request.input);
    if (!tensor.name.ends_with(kWeightSuffix) || !is_maskable(tensor.dtype)) continue;
    tensor.mask = {format, tensor.name.substr(0, tensor.name.size() - kWeightSuffix.size()),
                   tensor.dtype, tensor.shape[0], tensor.shape[1]};
    chosen.push_back(&tensor);
  }
  for (const ModulePattern& entry : unused) {
    log.warn("--ignore " + entry.text() + " matches no layer that would be masked");
  }
  if (!chosen.empty()) return chosen;
  throw InputError(request.input,
                   is_model ? "has no linear layer in a numbered block that is left to mask"
                            : "has no matrix of floats, I8 or F8_E4M3 whose name ends in .weight",
                   "use the format hf, or ignore fewer layers");
}

void refuse_crowded(const std::vector<Converted*>& chosen, const std::vector<Count>& counts,
                    const std::string& input) {
  const auto is_crowded = [](const Count& count) { return count.crowded >= 0; };
  const auto first = std::ranges::find_if(counts, is_crowded);
  if (first == counts.end()) return;
  const LogicalTensor& matrix = *chosen[first - counts.begin()]->logical;
  const Index column = first->crowded % matrix.shape[1];
  throw InputError(
      input,
      fmt::format("'{}' is not 2:4: row {} has more than two values in columns {} to {} ({} of {} "
                  "are not 2:4)",
                  matrix.module(), first->crowded / matrix.shape[1], column, column + 3,
                  std::ranges::count_if(counts, is_crowded), counted(std::ssize(counts), "layer")),
      "prune with --set prune.pattern=2:4, use --to sparse-bitmask, or " +
          leave_out(matrix.module()));
}

}  // namespace

std::string unread_by_loaders(BitmaskFormat format) {
  return fmt::format(
      "current transformers and vLLM do not read {}; compressed-tensors 0.14 is the last that does",
      name_of(format));
}

std::vector<Range> pieces_of(const BitmaskLayout& mask) {
  std::vector<Range> pieces;
  for_each_piece({0, mask.rows * mask.columns}, round_up(kMaskedElements, mask.columns),
                 [&](Range piece) { pieces.push_back(piece); });
  return pieces;
}

Masking mask_linear_layers(const HostContext& context, BitmaskFormat format,
                           const ConvertRequest& request, const LogicalCheckpoint& source,
                           std::vector<Converted>& tensors) {
  const std::vector<Converted*> chosen = context.cluster.agreed([&] {
    return choose(format, request, source.checkpoint().has_config(), tensors, context.log);
  });
  if (!request.modules) {
    context.log.warn(unread_by_loaders(format) + ", and `shardpress convert` turns it back");
  }

  std::vector<std::vector<Range>> pieces;
  pieces.reserve(chosen.size());
  for (const Converted* tensor : chosen) pieces.push_back(pieces_of(*tensor->mask));
  const std::vector<Count> counts =
      measure_pieces(context, "counting zeros", pieces, [&](Index item, Range piece) {
        const MaskedRows rows = chosen[item]->mask->encode(chosen[item]->read(source, piece));
        return Count{std::reduce(rows.counts.begin(), rows.counts.end()), rows.zeros,
                     rows.crowded ? piece.begin + *rows.crowded : -1};
      });
  context.cluster.together([&] { refuse_crowded(chosen, counts, request.input); });

  Masking masking{};
  std::vector<Converted> parts;
  Index zeros = 0;
  Index elements = 0;
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    const Converted& matrix = *chosen[i];
    const BitmaskLayout& mask = *matrix.mask;
    const auto add = [&](const TensorSpec& spec, Converted::Content content) {
      parts.push_back({spec, content, matrix.logical, matrix.stored, mask});
    };
    add(mask.values(counts[i].values), kValues);
    add(mask.mask(), kMask);
    add(mask.shape(), kShape);
    if (const auto offsets = mask.row_offsets()) add(*offsets, kRowOffsets);
    masking.modules.push_back(mask.module);
    zeros += counts[i].zeros;
    elements += matrix.logical->elements();
  }
  std::erase_if(tensors, [](const Converted& tensor) { return tensor.mask.has_value(); });
  tensors.insert(tensors.end(), parts.begin(), parts.end());
  masking.sparsity = static_cast<double>(zeros) / static_cast<double>(elements);
  return masking;
}

}  // namespace shardpress
