#include <fmt/format.h>

#include "formats/trtllm/trtllm.h"
#include "formats/trtllm/trtllm_layout.h"
#include "quant/grid.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCopyAgain = "copy the checkpoint again";
constexpr const char* kUseUnconverted = "convert the Hugging Face checkpoint that it was made from";

/// Tensors that are put together from rectangles. Of those that ranks repeat, the first counts.
class Mosaic {
 public:
  void add(const std::string& name, Index row, Index column, const LazyTensor& piece) {
    pieces_[name][row].try_emplace(column, piece);
  }

  [[nodiscard]] TensorMap assemble() const {
    TensorMap tensors;
    for (const auto& [name, rows] : pieces_) {
      std::vector<LazyTensor> bands;
      for (const auto& [row, columns] : rows) {
        std::vector<LazyTensor> band;
        for (const auto& [column, piece] : columns) band.push_back(piece);
        bands.push_back(join_columns(band));
      }
      tensors.emplace(name, stack_rows(bands));
    }
    return tensors;
  }

 private:
  std::map<std::string, std::map<Index, std::map<Index, LazyTensor>>> pieces_;
};

LazyTensor unpair_rows(const LazyTensor& packed) {
  const Index size = packed.row_size();
  return packed.derived_by_rows(kI8, {2 * packed.rows(), size}, 2, [=](Range rows) {
    const Bytes pairs = packed.read_rows({rows.begin / 2, rows.end / 2});
    Bytes codes(2 * pairs.size());
    for (Index i = 0; i < std::ssize(codes); ++i) {
      const auto field =
          static_cast<int>(pairs[i / size / 2 * size + i % size] >> (i / size % 2 * 4)) & 0x0F;
      codes[i] = static_cast<std::byte>((field ^ 8) - 8);
    }
    return codes;
  });
}

struct Scaling {
  /// One row of scales for all rows of codes, or one for each; a column for each group.
  LazyTensor scales;
  /// A factor for each column, or its reciprocal.
  std::optional<LazyTensor> inputs;
  bool divides = false;
};

LazyTensor decoded(const LazyTensor& codes, const Scaling& scaling, FloatType type) {
  return codes.derived_by_rows(dtype_of(type), codes.shape, 1, [=](Range rows) {
    const Index size = codes.row_size();
    const Index groups = scaling.scales.row_size();
    const bool is_shared = scaling.scales.rows() == 1;
    const std::vector<float> scales = scaling.scales.float_rows(is_shared ? Range{0, 1} : rows);
    std::vector<float> factors =
        scaling.inputs ? scaling.inputs->float_rows({0, size}) : std::vector(size, 1.0F);
    for (float& factor : factors) factor = scaling.divides ? 1 / factor : factor;
    const Grid grid = codes.dtype == kI8 ? integer_grid(8) : fp8_grid();
    const Bytes bytes = codes.read_rows(rows);
    std::vector<float> values(bytes.size());
    for (Index row = 0; row < rows.size(); ++row) {
      for (Index i = 0; i < size; ++i) {
        values[row * size + i] = grid.from_byte(static_cast<std::uint8_t>(bytes[row * size + i])) *
                                 scales[(is_shared ? 0 : row * groups) + i / (size / groups)] *
                                 factors[i];
      }
    }
    return narrow(values, type);
  });
}

class RankReader {
 public:
  RankReader(const ModelTensors& trt, ModelTensors file, const Architecture& architecture,
             Mosaic& mosaic)
      : config_(trt.fields()),
        type_(trt.type()),
        file_(std::move(file)),
        architecture_(architecture),
        mosaic_(mosaic) {}

  void add(const TrtRank& rank, const TrtMapping& mapping, Index number) {
    if (rank.has_embedding) add_embedding(rank, mapping.tp, number);
    for (const TrtWhole& whole : rank.wholes) {
      mosaic_.add(whole.source.name, 0, 0, floats(whole.name, whole.source.shape));
    }
    for (const TrtLinear& linear : rank.linears) add_linear(linear);
    if (rank.has_head && architecture_.head != architecture_.embedding)
      add_table(kTrtHead, architecture_.head, rank.vocabulary);
    for (const auto& [name, tensor] : file_.tensors) {
      if (name == kTrtHead || name.ends_with(".kv_cache_scaling_factor") ||
          name.ends_with(".activation_scaling_factor"))
        continue;
      throw InputError(tensor.file,
                       "holds tensor '" + name + "', which has no place in a Hugging Face model",
                       kUseUnconverted);
    }
  }

 private:
  LazyTensor take(const std::string& name, const std::vector<Index>& shape,
                  bool (*has_type)(DType)) {
    LazyTensor tensor = file_.at(name, shape);
    file_.tensors.erase(name);
    if (has_type(tensor.dtype)) return tensor;
    throw InputError(tensor.file,
                     fmt::format("tensor '{}' has type {}, which config.json does not explain",
                                 name, tensor.dtype.name),
                     kUseUnconverted);
  }

  LazyTensor floats(const std::string& name, const std::vector<Index>& shape) {
    return take(name, shape, [](DType dtype) { return float_type_of(dtype).has_value(); });
  }

  LazyTensor codes(const std::string& name, const std::vector<Index>& shape) {
    return take(name, shape, [](DType dtype) { return dtype == kI8 || dtype == kF8E4M3; });
  }

  // Writers differ in the dimensions of 1 that they give a vector.
  LazyTensor vector(const std::string& name, Index size) {
    const auto found = file_.tensors.find(name);
    if (found != file_.tensors.end() && found->second.elements() == size)
      found->second.shape = {size};
    return floats(name, {size});
  }

  std::optional<LazyTensor> optional_vector(const std::string& name, Index size) {
    return file_.tensors.contains(name) ? std::optional(vector(name, size)) : std::nullopt;
  }

  void add_table(const std::string& name, const std::string& to, Range rows) {
    const Range real = rows.overlap({0, architecture_.vocabulary});
    const LazyTensor padded = floats(name, {rows.size(), architecture_.hidden});
    mosaic_.add(to, rows.begin, 0, rows_of(padded, {0, real.size()}));
  }

  void add_embedding(const TrtRank& rank, Index tp, Index number) {
    const bool is_cut = config_.flag("use_parallel_embedding", false);
    if (is_cut && config_.integer("embedding_sharding_dim", 0) == 0)
      return add_table(kTrtEmbedding, architecture_.embedding, rank.vocabulary);
    const Index columns = architecture_.hidden / (is_cut ? tp : 1);
    mosaic_.add(architecture_.embedding, 0, is_cut ? number * columns : 0,
                floats(kTrtEmbedding, {architecture_.vocabulary, columns}));
  }

  LazyTensor weight_of(const TrtLinear& layer) {
    const Fields quantization = config_.object("quantization");
    const std::string algorithm = quantization.text("quant_algo", "");
    const std::string& module = layer.module;
    const std::string name = module + ".weight";
    const Index rows = layer.rows();
    const Index columns = layer.columns();
    const auto found = file_.tensors.find(name);
    const bool is_float =
        found == file_.tensors.end() ||
        (float_type_of(found->second.dtype) && !file_.tensors.contains(module + ".zero"));
    if (is_float || algorithm.empty())
      return reshaped(floats(name, layer.shape()), {rows, columns});
    if (algorithm == "W8A16" || algorithm == "W4A16" || algorithm.ends_with("_GPTQ")) {
      throw InputError(
          found->second.file,
          fmt::format(
              "holds {} weights in a GPU-specific byte order, and does not record for which GPU",
              algorithm),
          kUseUnconverted);
    }
    if (algorithm == kTrtFp8 && layer.experts == 0)
      return decoded(retyped(codes(name, layer.shape()), kF8E4M3),
                     {vector(module + ".weights_scaling_factor", 1)}, type_);
    if (algorithm == kTrtSmoothQuant && layer.experts == 0) {
      return decoded(codes(name, layer.shape()),
                     {vector(module + ".per_channel_scale", rows),
                      optional_vector(module + ".smoother", columns), true},
                     type_);
    }
    const Index group = quantization.count("group_size", 128);
    if (algorithm == kTrtAwq && layer.experts == 0 && rows % 2 == 0 && columns % group == 0) {
      return decoded(unpair_rows(codes(name, {rows / 2, columns})),
                     {floats(module + ".weights_scaling_factor", {rows, columns / group}),
                      optional_vector(module + ".prequant_scaling_factor", columns)},
                     type_);
    }
    throw quantization.error("quant_algo",
                             "is '" + algorithm + "', which cannot be decoded for " + module,
                             kUseUnconverted);
  }

  void add_linear(const TrtLinear& layer) {
    const LazyTensor weight = weight_of(layer);
    const std::optional<LazyTensor> bias =
        layer.has_bias() ? std::optional(floats(layer.module + ".bias", {layer.rows()}))
                         : std::nullopt;
    Index start = 0;
    for (const TrtLinear::Part& part : layer.parts) {
      const Range own{start, start + part.rows.size()};
      mosaic_.add(part.linear->weight(), part.rows.begin, part.columns.begin, rows_of(weight, own));
      if (bias) mosaic_.add(part.linear->bias(), part.rows.begin, 0, rows_of(*bias, own));
      start = own.end;
    }
  }

  Fields config_;
  FloatType type_;
  ModelTensors file_;
  const Architecture& architecture_;
  Mosaic& mosaic_;
};

TrtMapping read_mapping(const Fields& config) {
  const Fields mapping = config.object("mapping");
  TrtMapping result{mapping.count("tp_size", 1), mapping.count("pp_size", 1)};
  if (mapping.count("world_size", 1) != result.ranks()) {
    throw mapping.error(
        "world_size", "is not 'tp_size' times 'pp_size', and context parallelism cannot be merged",
        kUseUnconverted);
  }
  const Index moe_tp = mapping.integer("moe_tp_size", -1);
  const Index moe_ep = mapping.integer("moe_ep_size", -1);
  result.moe_ep = moe_ep > 0 ? moe_ep : moe_tp > 0 ? std::max<Index>(result.tp / moe_tp, 1) : 1;
  return result;
}

void add_tables(const Fields& tables, ModelTensors& model) {
  for (const std::string& name : tables.keys()) {
    const FloatType type =
        float_type_named(tables.object(name).text("dtype")).value_or(FloatType::kF32);
    std::vector<float> values;
    for (const Index bits : tables.object(name).sizes("float32_bits"))
      values.push_back(float_from(bits));
    LazyTensor table = holding(dtype_of(type), {std::ssize(values)}, narrow(values, type));
    table.file = model.folder / kOriginName;
    model.add(name, table);
  }
}

Json read_origin(const ModelTensors& trt, bool has_head) {
  const Path path = trt.folder / kOriginName;
  if (!fs::exists(path))
    return {{"config", config_from_trtllm(trt, has_head)}, {"head", has_head ? kTrtHead : ""}};
  constexpr const char* kRemove = "remove it, and the config is derived from TensorRT-LLM's";
  Json origin = read_json_object(path, kRemove, limits::kSettings);
  const Fields fields(origin, path);
  if (fields.integer("version") != 1) throw fields.error("version", "is not 1", kRemove);
  check_trtllm_family(fields.object("config"));
  return origin;
}

void check_origin(const ModelTensors& trt, const Json& implied) {
  for (const auto& field : implied.items()) {
    const std::string& key = field.key();
    if (key == "embedding_sharding_dim" || key == "use_parallel_embedding" || key == "logits_dtype")
      continue;
    if (!trt.config.contains(key) || trt.config.at(key) == field.value()) continue;
    throw trt.fields().error(key,
                             fmt::format("is {}, and {} has {}", brief(trt.config.at(key)),
                                         kOriginName, brief(field.value())),
                             "change both alike, or remove that file");
  }
}

// Such as "FP8 and KV-cache scales"; empty if nothing is quantized.
std::string describe_quantization(const Fields& config) {
  const Fields quantization = config.object("quantization");
  const std::string weights = quantization.text("quant_algo", "");
  return quantization.has("kv_cache_quant_algo")
             ? weights + (weights.empty() ? "" : " and ") + "KV-cache scales"
             : weights;
}

bool stores_only_floats(const std::string& quantization) {
  return quantization.empty() || quantization == "W8A16" || quantization == "W4A16";
}

}  // namespace

TrtQuantization quantization_to_reshard(const Path& folder) {
  if (folder.empty() || !is_trtllm(folder)) return {};
  const Json config = read_json_object(folder / kConfigName, kCopyAgain, limits::kSettings);
  const std::string quantization = describe_quantization({config, folder / kConfigName});
  if (stores_only_floats(quantization)) return {quantization};
  throw InputError(folder, "has " + quantization + ", which resharding would lose",
                   "compress the original again with the new degrees, or decode this with --to hf");
}

bool is_trtllm(const Path& folder) {
  if (!fs::is_regular_file(folder / kConfigName)) return false;
  const Json config = read_json_object(folder / kConfigName, kCopyAgain, limits::kSettings);
  return config.contains("architecture") &&
         (config.contains("mapping") || fs::exists(folder / "rank0.safetensors"));
}

std::vector<Path> trtllm_rank_files(const Path& folder, const Fields& config) {
  const Index ranks =
      config.object("mapping").count_up_to(limits::kWeightFiles, "files", "world_size", 1);
  std::vector<Path> files;
  for (Index rank = 0; rank < ranks; ++rank) {
    files.push_back(folder / fmt::format("rank{}.safetensors", rank));
    if (fs::exists(files.back())) continue;
    throw InputError(files.back(),
                     fmt::format("is missing, and config.json has a world_size of {}", ranks),
                     kCopyAgain);
  }
  return files;
}

ModelTensors read_trtllm(const Path& folder, std::set<Path>& files) {
  const ModelTensors trt{read_json_object(folder / kConfigName, kCopyAgain, limits::kSettings),
                         folder};
  if (trt.fields().flag("is_pruned", false))
    throw trt.fields().error("is_pruned", "is true, so its weights have been stripped",
                             "give the full checkpoint");
  const TrtMapping mapping = read_mapping(trt.fields());
  std::vector<ModelTensors> ranks;
  Index matrices = 0;
  for (const Path& file : trtllm_rank_files(folder, trt.fields())) {
    files.insert(file);
    ranks.push_back(tensors_of(Checkpoint::of_files({file})));
    ranks.back().folder = file;
    for (const auto& [name, tensor] : ranks.back().tensors)
      matrices += tensor.shape.size() == 3 ? tensor.rows() : 1;
    if (matrices > limits::kTensors)
      refuse_excess(folder, "the checkpoint", limits::kTensors, "tensors", kCopyAgain);
  }
  const Json origin = read_origin(trt, ranks.back().tensors.contains(kTrtHead));
  const Fields kept(origin, folder / kOriginName);
  if (kept.has("version")) files.insert(folder / kOriginName);

  ModelTensors model{origin.at("config"), folder};
  const std::string embedding = kept.text("embedding", "");
  const auto contains = [&](const std::string& name) {
    if (name == "wpe.weight") return embedding == "wte.weight";
    return name == kTrtHead ? kept.text("head") == name : embedding != kTrtHead;
  };
  const Architecture architecture = describe_architecture(model.fields(), {contains, matrices});
  mapping.check(architecture, folder / kConfigName);
  if (kept.has("version")) check_origin(trt, trtllm_config_of(model, architecture));
  if (const std::string own = describe_quantization(trt.fields()); !stores_only_floats(own))
    model.notes.push_back(
        fmt::format("{} is read as floats, without its {}", folder.string(), own));
  Mosaic mosaic;
  for (Index rank = 0; rank < mapping.ranks(); ++rank)
    RankReader(trt, std::move(ranks[rank]), architecture, mosaic)
        .add({architecture, mapping, rank}, mapping, rank);
  model.tensors = mosaic.assemble();
  for (const LinearSpec* linear : architecture.linears()) {
    LazyTensor& weight = model.tensors.at(linear->weight());
    if (linear->transposed) weight = transposed(weight);
  }
  // Routers are stored widened.
  const std::optional<FloatType> routers = float_type_named(kept.text("routers", ""));
  for (const BlockSpec& block : architecture.blocks) {
    if (!block.mixture || !routers) continue;
    LazyTensor& router = model.tensors.at(block.mixture->router);
    router = cast(router, *routers, block.mixture->router);
  }
  add_tables(kept.object("tables"), model);
  return model;
}

}  // namespace shardpress
