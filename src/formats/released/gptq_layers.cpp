#include "formats/released/gptq_layers.h"

#include <fmt/format.h>

#include <array>

#include "base/remedies.h"
#include "quant/packing.h"
#include "tensors/transpose_bytes.h"

namespace shardpress {
namespace {

using PackedWords = std::vector<std::uint32_t>;

/// The nibble of an AWQ word that holds each of its eight outputs.
constexpr std::array kAwqNibbles{0, 4, 1, 5, 2, 6, 3, 7};
constexpr Index kAwqOutputs = 8;
/// This many fields are whole words at any width.
constexpr Index kWholeWordFields = 32;

PackedWords words_in(const Bytes& bytes) {
  PackedWords words(bytes.size() / sizeof(std::uint32_t));
  if (!bytes.empty()) std::memcpy(words.data(), bytes.data(), bytes.size());
  return words;
}

Bytes bytes_in(const PackedWords& words) {
  const auto bytes = std::as_bytes(std::span(words));
  return {bytes.begin(), bytes.end()};
}

std::uint32_t awq_field(std::uint32_t word, Index output) {
  return (word >> (4 * kAwqNibbles.at(output % kAwqOutputs))) & 0xFU;
}

LazyTensor stored_view(const Checkpoint& source, const std::string& name) {
  const SourceTensor& tensor = source.tensor(name);
  return {tensor.dtype, tensor.shape, tensor.file, [&source, &tensor](Range elements) {
            return source.read(tensor, elements.scaled(tensor.dtype.bits / 8));
          }};
}

// Keeps no band, since that would push out the band of the codes.
LazyTensor transposed_directly(const LazyTensor& matrix) {
  return matrix.derived_by_rows(
      matrix.dtype, {matrix.row_size(), matrix.rows()}, 1, [matrix](Range rows) {
        const Index width = matrix.dtype.bits / 8;
        const Bytes columns = columns_of(matrix, rows).read_rows({0, matrix.rows()});
        Bytes bytes(columns.size());
        transpose_bytes(columns.data(), rows.size() * width, bytes.data(), matrix.rows() * width,
                        matrix.rows(), rows.size(), width);
        return bytes;
      });
}

LazyTensor awq_codes(const LazyTensor& qweight) {
  const LazyTensor turned = transposed(qweight);
  const Index inputs = qweight.rows();
  const Index width = inputs / kAwqOutputs;
  return turned.derived_by_rows(
      kI32, {turned.rows() * kAwqOutputs, width}, kAwqOutputs, [=](Range rows) {
        const PackedWords from =
            words_in(turned.read_rows({rows.begin / kAwqOutputs, rows.end / kAwqOutputs}));
        PackedWords to(from.size());
        for (Index row = 0; row < rows.size(); ++row) {
          const std::uint32_t* const own = &from[row / kAwqOutputs * inputs];
          for (Index i = 0; i < inputs; ++i)
            to[row * width + i / kAwqOutputs] |= awq_field(own[i], row) << (4 * (i % kAwqOutputs));
        }
        return bytes_in(to);
      });
}

// The true zero points, packed down the rows: [words, groups].
LazyTensor true_zero_points(const LazyTensor& qzeros, const GptqSettings& settings, int bits) {
  LazyTensor turned = transposed_directly(qzeros);
  if (!settings.is_awq && !settings.has_lowered_zeros) return turned;
  const Index groups = qzeros.rows();
  return turned.derived_by_rows(kI32, turned.shape, bits, [=](Range rows) {
    const Packing fields{.bits = bits, .floating = true};  // No offset.
    const PackedWords from = words_in(turned.read_rows(rows));
    PackedWords to(from.size());
    for (Index i = 0; i < std::ssize(to); ++i) {
      const auto word_at = [&](Index word) { return from[word * groups + i % groups]; };
      // A lowered field of all ones wraps round to 0.
      to[i] = fields.word(i / groups, rows.size() * kWholeWordFields / bits, [&](Index output) {
        return static_cast<std::uint8_t>(settings.is_awq
                                             ? awq_field(word_at(output / kAwqOutputs), output)
                                             : fields.code(output, word_at) + 1);
      });
    }
    return bytes_in(to);
  });
}

// AutoGPTQ gives every layer a bias, of zeros where the model has none. Loaders ignore those.
std::set<std::string> find_spare_biases(const Checkpoint& source) {
  const auto contains = [&](const std::string& name) {
    return source.contains(name) || (name.ends_with(".weight") &&
                                     source.contains(name.substr(0, name.rfind('.')) + ".qweight"));
  };
  std::set<std::string> names;
  try {
    const Architecture model = describe_architecture(
        source.config(), {.contains = contains, .count = std::ssize(source.tensors())});
    for (const LinearSpec* linear : model.linears()) {
      if (!linear->has_bias && source.contains(linear->bias())) names.insert(linear->bias());
    }
  } catch (const InputError&) {
    return {};  // Without a description of the model, all its biases are carried.
  }
  return names;
}

/// Lays out one layer. Tensors that the layout has no use for must hold what the settings imply,
/// which is checked along with the scales.
class Repacker {
 public:
  Repacker(const Checkpoint& source, const GptqSettings& settings, const std::string& module)
      : source_(source),
        settings_(settings),
        codes_(module + ".qweight"),
        scales_(module + ".scales"),
        zeros_(module + ".qzeros"),
        layer_{.linear = {module}, .stored = {codes_, scales_, zeros_}} {}

  RepackedLayer run(FloatType type, bool has_spare_bias) && {
    measure();
    const QuantizedLayout::Names names = layer_.layout.names(layer_.linear.module);
    const LazyTensor codes = stored_view(source_, codes_);
    layer_.views.emplace_back(names.codes, settings_.is_awq ? awq_codes(codes) : transposed(codes));
    add_zero_points(names.zero_points);
    add_group_indices(names.group_indices);
    if (has_spare_bias) add_spare_bias();
    const LazyTensor scales =
        cast(transposed_directly(stored_view(source_, scales_)), type, scales_);
    layer_.views.emplace_back(names.scales,
                              scales.derived_by_rows(scales.dtype, scales.shape, 1,
                                                     [scales, checks = checks_](Range rows) {
                                                       for (const auto& check : checks) check(rows);
                                                       return scales.read_rows(rows);
                                                     }));
    return std::move(layer_);
  }

 private:
  [[nodiscard]] const std::vector<Index>& matrix_shape(const std::string& name) const {
    const SourceTensor& tensor = source_.tensor(name);
    if (tensor.shape.size() == 2 && tensor.bytes() > 0) return tensor.shape;
    throw InputError(
        tensor.file,
        fmt::format("quantized tensor '{}' has shape {}, and only matrices can be read", name,
                    format_shape(tensor.shape)),
        kDecompressElsewhere);
  }

  void measure() {
    const Index outputs = matrix_shape(scales_)[1];
    const Index groups = matrix_shape(scales_)[0];
    Index bits = settings_.bits;
    if (const Index own = matrix_shape(zeros_)[1] * kWholeWordFields / outputs;
        settings_.varies && own >= 2 && own <= 8) {
      bits = own;
    }
    const Index height = matrix_shape(codes_)[0];
    const Index inputs = settings_.is_awq ? height : height * kWholeWordFields / bits;
    if (inputs * bits % kWholeWordFields != 0 || outputs * bits % kWholeWordFields != 0) {
      throw InputError(source_.tensor(codes_).file,
                       fmt::format("{} by {} codes of {} bits do not fill the words of '{}'",
                                   outputs, inputs, bits, codes_),
                       kWrongConfig);
    }
    Index size = settings_.group_size == -1 ? inputs : settings_.group_size;
    if (settings_.varies && ceil_div(inputs, size) != groups && inputs % groups == 0)
      size = inputs / groups;
    const Index width = outputs * bits / kWholeWordFields;
    source_.expect(codes_, {height, settings_.is_awq ? width : outputs}, kI32);
    source_.expect(scales_, {ceil_div(inputs, size), outputs});
    source_.expect(zeros_, {groups, width}, kI32);

    layer_.linear.rows = outputs;
    layer_.linear.columns = inputs;
    // Only a block may be short, so groups that do not divide a row are blocks of one row.
    const Granularity granularity = groups == 1          ? Granularity::kChannel
                                    : inputs % size == 0 ? Granularity::kGroup
                                                         : Granularity::kBlock;
    layer_.layout = {.weights = {integer_grid(static_cast<int>(bits)), granularity,
                                 groups == 1 ? 0 : size, settings_.symmetric},
                     .packed = true};
  }

  void add_zero_points(const std::string& view) {
    const Packing packing = Packing::of(layer_.layout.weights.grid);
    const LazyTensor zeros =
        true_zero_points(stored_view(source_, zeros_), settings_, packing.bits);
    if (!settings_.symmetric) {
      layer_.views.emplace_back(view, zeros);
      return;
    }
    checks_.emplace_back([zeros, packing, name = zeros_](Range rows) {
      const Range range{rows.begin * packing.bits / kWholeWordFields, packing.words(rows.end)};
      const PackedWords words = words_in(zeros.read_rows(range));
      const Index count = zeros.rows() * kWholeWordFields / packing.bits;
      for (Index i = 0; i < std::ssize(words); ++i) {
        const Index index = range.begin + i / zeros.row_size();
        if (words[i] == packing.word(index, count, [](Index) { return std::uint8_t{0}; })) continue;
        throw InputError(zeros.file,
                         "tensor '" + name + "' has zero points, though the config says 'sym'",
                         "correct 'sym' or 'checkpoint_format' in the model's config");
      }
    });
  }

  void add_group_indices(const std::string& view) {
    const std::string name = layer_.linear.module + ".g_idx";
    if (!source_.contains(name)) return;
    source_.expect(name, {layer_.linear.columns}, kI32);
    layer_.stored.push_back(name);
    const LazyTensor indices = stored_view(source_, name);
    const WeightFormat& format = layer_.layout.weights;
    if (settings_.reordered && format.granularity != Granularity::kChannel) {
      layer_.views.emplace_back(view, indices);
      return;
    }
    checks_.emplace_back([indices, name, size = format.columns_per_scale(indices.rows())](Range) {
      const PackedWords groups = words_in(indices.read({0, indices.rows()}));
      for (Index i = 0; i < std::ssize(groups); ++i) {
        if (Index{groups[i]} == i / size) continue;
        throw InputError(
            indices.file,
            "tensor '" + name + "' reorders groups, though the config says it does not",
            "correct 'desc_act' or 'static_groups' in the model's config");
      }
    });
  }

  void add_spare_bias() {
    const std::string name = layer_.linear.bias();
    source_.expect(name, {layer_.linear.rows});
    layer_.stored.push_back(name);
    checks_.emplace_back([bias = stored_view(source_, name), name](Range rows) {
      if (std::ranges::count(bias.float_rows(rows), 0.0F) == rows.size()) return;
      throw InputError(bias.file,
                       "tensor '" + name + "' is not zero, and config.json calls for no such bias",
                       kWrongConfig);
    });
  }

  const Checkpoint& source_;
  const GptqSettings& settings_;
  std::string codes_;
  std::string scales_;
  std::string zeros_;
  RepackedLayer layer_;
  /// Each throws `InputError` if some rows of the layer contradict the settings.
  std::vector<std::function<void(Range rows)>> checks_;
};

}  // namespace

std::vector<RepackedLayer> repack_layers(const Checkpoint& source, const GptqSettings& settings,
                                         const std::set<std::string>& modules, FloatType type) {
  const std::set<std::string> spare = find_spare_biases(source);
  std::vector<RepackedLayer> layers;
  layers.reserve(modules.size());
  for (const std::string& module : modules)
    layers.push_back(
        Repacker(source, settings, module).run(type, spare.contains(module + ".bias")));
  return layers;
}

}  // namespace shardpress
