#include <fmt/format.h>

#include <numeric>

#include "formats/compressed_tensors/quantized_layout.h"
#include "formats/trtllm/trtllm.h"
#include "formats/trtllm/trtllm_layout.h"

namespace shardpress {
namespace {

using Part = TrtLinear::Part;

// From two codes a byte along a row, offset by 8, to two rows a byte in two's complement.
LazyTensor pair_rows(const LazyTensor& packed) {
  const Index size = packed.row_size();
  return packed.derived_by_rows(kI8, {packed.rows() / 2, 2 * size}, 1, [=](Range rows) {
    const Bytes codes = packed.read_rows(rows.scaled(2));
    Bytes bytes(codes.size());
    for (Index row = 0; row < rows.size(); ++row) {
      for (Index i = 0; i < size; ++i) {
        const std::byte even = codes[2 * row * size + i] ^ std::byte{0x88};
        const std::byte odd = codes[(2 * row + 1) * size + i] ^ std::byte{0x88};
        bytes[2 * (row * size + i)] = (even & std::byte{0x0F}) | odd << 4;
        bytes[2 * (row * size + i) + 1] = even >> 4 | (odd & std::byte{0xF0});
      }
    }
    return bytes;
  });
}

LazyTensor as_bytes(const LazyTensor& words) {
  return words.derived_by_rows(kU8, {words.rows(), 4 * words.row_size()}, 1,
                               [words](Range rows) { return words.read_rows(rows); });
}

class RankWriter {
 public:
  RankWriter(const ModelTensors& model, const Architecture& architecture,
             const TrtQuantization& quantization, FloatType type, std::set<std::string>& used)
      : model_(model),
        architecture_(architecture),
        quantization_(quantization),
        type_(type),
        used_(used) {}

  NamedTensors tensors_of(const TrtRank& rank) && {
    const std::vector table{architecture_.vocabulary, architecture_.hidden};
    if (rank.has_embedding) add(kTrtEmbedding, floats(architecture_.embedding, table, type_));
    for (const TrtWhole& whole : rank.wholes)
      add(whole.name,
          floats(whole.source.name, whole.source.shape, whole.is_router ? FloatType::kF32 : type_));
    for (const TrtLinear& linear : rank.linears) add_linear(linear);
    for (const auto& [prefix, block] : rank.blocks) {
      if (quantization_.fp8_kv_cache) add_cache_scale(prefix, *block);
    }
    if (rank.has_head) {
      const Index padding = std::max<Index>(rank.vocabulary.end - architecture_.vocabulary, 0);
      add(kTrtHead, rows_of(stack_rows({floats(architecture_.head, table, type_),
                                        filled(type_, {padding, table[1]}, 0)}),
                            rank.vocabulary));
    }
    return std::move(tensors_);
  }

 private:
  void add(const std::string& name, const LazyTensor& tensor) {
    tensors_.emplace_back(name, tensor);
  }

  LazyTensor stored(const std::string& name, const std::vector<Index>& shape) {
    used_.insert(name);
    return model_.at(name, shape);
  }

  LazyTensor floats(const std::string& name, const std::vector<Index>& shape, FloatType type) {
    const LazyTensor tensor = stored(name, shape);
    if (float_type_of(tensor.dtype)) return cast(tensor, type, name);
    throw InputError(
        tensor.file,
        fmt::format("tensor '{}' has type {}, and is no float", name, tensor.dtype.name),
        "use the model's dense original");
  }

  // `whole(linear)` has a row for each of the layer's, and a column for every `per_column`.
  template <class Whole>
  static LazyTensor cut(const TrtLinear& layer, Index per_column, const Whole& whole) {
    std::vector<LazyTensor> parts;
    for (const Part& part : layer.parts) {
      const LazyTensor rows = rows_of(whole(*part.linear), part.rows);
      parts.push_back(per_column == 0 ? rows
                                      : columns_of(rows, {part.columns.begin / per_column,
                                                          part.columns.end / per_column}));
    }
    return stack_rows(parts);
  }

  void add_linear(const TrtLinear& layer) {
    if (layer.has_bias()) {
      add(layer.module + ".bias", cut(layer, 0, [&](const LinearSpec& each) {
            return floats(each.bias(), {each.rows}, type_);
          }));
    }
    if (quantization_.algorithm == kTrtAwq) return add_awq(layer);
    const bool has_codes =
        quantization_.algorithm == kTrtFp8 || quantization_.algorithm == kTrtSmoothQuant;
    add(layer.module + ".weight",
        reshaped(cut(layer, 1,
                     [&](const LinearSpec& each) {
                       if (each.transposed)
                         return transposed(floats(each.weight(), {each.columns, each.rows}, type_));
                       const std::vector shape{each.rows, each.columns};
                       return has_codes ? stored(each.weight(), shape)
                                        : floats(each.weight(), shape, type_);
                     }),
                 layer.shape()));
    if (quantization_.algorithm == kTrtFp8) add_fp8_scales(layer);
    if (quantization_.algorithm == kTrtSmoothQuant) add_channel_scales(layer);
  }

  // Fused layers share the scale of their weights, and that of their input.
  void add_fp8_scales(const TrtLinear& layer) {
    const std::string& module = layer.parts.front().linear->module;
    add(layer.module + ".weights_scaling_factor",
        floats(module + ".weight_scale", {1}, FloatType::kF32));
    add(layer.module + ".activation_scaling_factor",
        floats(module + ".input_scale", {1}, FloatType::kF32));
    for (const Part& part : layer.parts)
      used_.insert({part.linear->module + ".weight_scale", part.linear->module + ".input_scale"});
  }

  // Smoothing is folded into the layer before, so the factors for the inputs are all one.
  void add_channel_scales(const TrtLinear& layer) {
    add(layer.module + ".per_channel_scale", reshaped(cut(layer, 0,
                                                          [&](const LinearSpec& each) {
                                                            return floats(
                                                                each.module + ".weight_scale",
                                                                {each.rows, 1}, FloatType::kF32);
                                                          }),
                                                      {1, layer.rows()}));
    if (layer.is_cut_by_column)
      add(layer.module + ".smoother", filled(FloatType::kF32, {1, layer.columns()}, 1));
  }

  void add_awq(const TrtLinear& layer) {
    const Index group = quantization_.group_size;
    if (layer.rows() % 2 != 0 || layer.columns() % std::lcm(group, 2) != 0) {
      throw InputError(model_.folder,
                       layer.module + " would be cut within a group, or a pair of 4-bit codes",
                       "choose another tensor-parallel degree");
    }
    add(layer.module + ".weight", pair_rows(cut(layer, 2, [&](const LinearSpec& each) {
          used_.insert(each.module + ".weight_shape");
          return as_bytes(
              stored(each.module + ".weight_packed", {each.rows, ceil_div(each.columns, 8)}));
        })));
    add(layer.module + ".weights_scaling_factor", cut(layer, group, [&](const LinearSpec& each) {
          return floats(each.module + ".weight_scale", {each.rows, each.columns / group}, type_);
        }));
    add(layer.module + ".prequant_scaling_factor", filled(type_, {1, layer.columns()}, 1));
  }

  // Keys and values share one scale.
  void add_cache_scale(const std::string& prefix, const BlockSpec& block) {
    const auto [keys, values] = cache_scales(block, Dialect::kCompressedTensors);
    const LazyTensor both = stack_rows(
        {floats(keys.name, {1}, FloatType::kF32), floats(values.name, {1}, FloatType::kF32)});
    add(prefix + "attention.kv_cache_scaling_factor",
        both.derived(kF32, {1}, [both](Range /*all*/) {
          return narrow(std::array{largest_magnitude(both.float_rows({0, 2}))}, FloatType::kF32);
        }));
  }

  const ModelTensors& model_;
  const Architecture& architecture_;
  const TrtQuantization& quantization_;
  FloatType type_;
  std::set<std::string>& used_;
  NamedTensors tensors_;
};

Json describe(const TrtQuantization& quantization) {
  const bool is_awq = quantization.algorithm == kTrtAwq;
  return {{"quant_algo", quantization.algorithm.empty() ? Json() : Json(quantization.algorithm)},
          {"kv_cache_quant_algo", quantization.fp8_kv_cache ? Json("FP8") : Json()},
          {"group_size", is_awq ? quantization.group_size : 128},
          {"has_zero_point", false},
          {"pre_quant_scale", is_awq},
          {"exclude_modules",
           quantization.algorithm.empty()
               ? Json()
               : Json::array({"lm_head", "*router", "*vocab_embedding", "*position_embedding"})}};
}

// A RoPE table is small enough to keep. Other unused tensors, such as GPT-2's causal masks, are
// dropped.
Json describe_origin(const ModelTensors& model, const Architecture& architecture,
                     const std::set<std::string>& used, std::vector<std::string>& dropped) {
  Json origin{{"version", 1},
              {"config", model.config},
              {"embedding", architecture.embedding},
              {"head", architecture.head},
              {"tables", Json::object()}};
  if (const MixtureSpec* mixture = architecture.mixture())
    origin["routers"] = torch_name(float_type_of(model.tensors.at(mixture->router).dtype).value());
  for (const auto& [name, tensor] : model.tensors) {
    if (used.contains(name)) continue;
    if (!name.ends_with(".inv_freq") || tensor.shape.size() != 1 ||
        tensor.rows() > limits::kHeadSize || !float_type_of(tensor.dtype) ||
        !all_finite(tensor.read_rows({0, tensor.rows()}), *float_type_of(tensor.dtype))) {
      dropped.push_back(name);
    } else {
      const std::vector<float> values = tensor.float_rows({0, tensor.rows()});
      std::vector<std::uint32_t> bits(values.size());
      std::ranges::transform(values, bits.begin(), bits_of);
      origin["tables"][name] = {{"dtype", torch_name(*float_type_of(tensor.dtype))},
                                {"float32_bits", bits}};
    }
  }
  return origin;
}

}  // namespace

Exported export_trtllm(const ModelTensors& source, const ExportRequest& request) {
  const TrtQuantization quantization = request.job != nullptr
                                           ? quantization_of_job(*request.job)
                                           : quantization_to_reshard(source.folder);
  ModelTensors model = source;
  check_trtllm_source(model.fields());
  model.unfuse_experts();
  const Architecture architecture = model.describe();
  // ChatGLM's unusual settings change the layout, whereas other families' are just copied.
  if (architecture.cannot_run && architecture.family == "chatglm")
    throw InputError(*architecture.cannot_run);
  const TrtMapping mapping{request.options.tp, request.options.pp};
  mapping.check(architecture, model.folder);
  const FloatType type = model.type();

  Exported exported;
  std::set<std::string> used;
  for (Index rank = 0; rank < mapping.ranks(); ++rank) {
    exported.files.push_back({.name = fmt::format("rank{}.safetensors", rank),
                              .tensors = RankWriter(model, architecture, quantization, type, used)
                                             .tensors_of({architecture, mapping, rank})});
    exported.files.back().sort_for_safetensors();
  }
  const auto is_cast = [&](const std::string& name) {
    const auto found = model.tensors.find(name);
    return found != model.tensors.end() &&
           float_type_of(found->second.dtype).value_or(type) != type &&
           !name.ends_with("moe.gate.weight");
  };
  if (const auto first = std::ranges::find_if(used, is_cast); first != used.end()) {
    exported.warnings.push_back(
        fmt::format("TensorRT-LLM takes one type, so tensors such as {} are cast to {}", *first,
                    torch_name(type)));
  }
  if (quantization.algorithm == kTrtAwq && quantization.group_size != 64 &&
      quantization.group_size != 128)
    exported.warnings.emplace_back(
        "TensorRT-LLM's kernels are reported to take only groups of 64 or 128");
  Json config = trtllm_config_of(model, architecture);
  config["dtype"] = torch_name(type);
  config["mapping"] = {
      {"world_size", mapping.ranks()}, {"tp_size", mapping.tp}, {"pp_size", mapping.pp}};
  config["quantization"] = describe(quantization);
  exported.config = pretty(config);
  exported.texts[kOriginName] =
      pretty(describe_origin(model, architecture, used, exported.dropped));
  return exported;
}

}  // namespace shardpress
