#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "data/tokenizer/gguf_vocabulary.h"
#include "formats/gguf/blocks.h"
#include "formats/gguf/gguf.h"
#include "formats/gguf/mixes.h"
#include "formats/gguf/tensor_table.h"
#include "io/gguf_file.h"
#include "models/tensor_names.h"
#include "models/unusual_tensors.h"

namespace shardpress {

namespace {

constexpr Index kMostSplits = 65'535;

const GgufFloats& floats_of(DType dtype) {
  return *std::ranges::find(kGgufFloats, dtype, &GgufFloats::dtype);
}

/// A source's tensor, with its codec if it is in blocks.
struct Coded {
  LazyTensor data;
  const BlockCodec* codec = nullptr;

  [[nodiscard]] std::vector<Index> shape() const {
    if (codec == nullptr) return data.shape;
    return {data.rows(), data.row_size() / codec->bytes * codec->weights()};
  }
  [[nodiscard]] std::string type() const {
    return codec != nullptr ? codec->name : std::string(data.dtype.name);
  }
};

class GgufWriter {
 public:
  GgufWriter(ModelTensors source, const ExportRequest& request)
      : source_(std::move(source)),
        request_(request),
        kind_(gguf_architecture_of(source_.fields())),
        type_(request.cast.value_or(source_.type())) {
    source_.unfuse_experts();
    for (const auto& [name, tensor] : source_.tensors) {
      const BlockCodec* codec = codec_in_name(name);
      left_.emplace(codec != nullptr ? module_of(name) + ".weight" : name, Coded{tensor, codec});
    }
  }

  [[nodiscard]] Exported write() && {
    const Architecture model = describe();
    keys_ = make_gguf_keys(kind_, model, text_config(source_.fields()));
    const std::vector<float> factors = gguf_rope_factors(kind_, model);
    if (!factors.empty()) {
      add(kRopeFactorsName, {std::ssize(factors)},
          {holding(kF32, {std::ssize(factors)}, narrow(factors, FloatType::kF32))});
    }
    for (const GgufEntry& entry : list_gguf_entries(kind_, model, source_.folder)) add(entry);
    Exported exported{.config = pretty(source_.config)};
    check_arithmetic(model, factors, exported.warnings);
    exported.traits = std::move(types_);
    exported.traits.emplace(kind_.name);
    for (const auto& each : left_) exported.dropped.push_back(each.first);

    keys_.update(
        make_gguf_vocabulary(source_.folder, text_config(source_.fields()), model.vocabulary));
    keys_.update({{"general.type", "model"},
                  {"general.name", request_.model_name},
                  {"general.file_type", file_type()},
                  {"general.quantization_version", 2}});
    const std::vector<Range> splits = cut_into_splits();
    for (std::size_t i = 0; i < splits.size(); ++i)
      exported.files.push_back(make_file(splits[i], i, splits.size()));
    return exported;
  }

 private:
  [[nodiscard]] Architecture describe() const {
    ShapesByName shapes;
    for (const auto& [name, tensor] : left_) shapes.emplace(name, tensor.shape());
    const Fields config = source_.fields();
    if (const std::optional<InputError> reason = why_undescribed(config)) throw InputError(*reason);
    Architecture model = describe_architecture(
        config, {.contains = [&](const std::string& name) { return shapes.contains(name); },
                 .count = std::ssize(shapes),
                 .shapes = &shapes});
    if (const auto reason = why_unusual(config, model, shapes)) throw InputError(*reason);
    if (model.cannot_run) throw InputError(*model.cannot_run);
    if (model.attention() != nullptr) return model;
    throw InputError(source_.folder, "has no block with attention, which llama.cpp needs",
                     "choose another format");
  }

  // Reads the keys back as llama.cpp does, since it has no key for many settings.
  void check_arithmetic(const Architecture& model, const std::vector<float>& factors,
                        std::vector<std::string>& warnings) const {
    GgufDescription file{keys_, source_.folder / kConfigName, {}, factors};
    for (const GgufTensor& tensor : listed_) file.shapes.emplace(tensor.name, tensor.shape);
    const Architecture served = describe_gguf(file, config_of_gguf(file));
    if (const std::string what = first_difference(model, served); !what.empty()) {
      throw InputError(
          file.file,
          fmt::format("sets {} in a way that llama.cpp's {} cannot follow", what, kind_.name),
          "choose another format");
    }
    if (served.context < model.context) {
      warnings.push_back(fmt::format(
          "llama.cpp's {} has no sliding window, so the file states a context of {} tokens",
          kind_.name, served.context));
    }
    const RopeOrigin& rope = model.attention()->rope.value().origin;
    if (rope.beta_fast != RopeOrigin().beta_fast || rope.beta_slow != RopeOrigin().beta_slow) {
      warnings.push_back(fmt::format(
          "llama.cpp may pass over the file's YaRN betas; run it with --yarn-beta-fast {:g} "
          "--yarn-beta-slow {:g}",
          rope.beta_fast, rope.beta_slow));
    }
  }

  [[nodiscard]] int file_type() const {
    if (request_.job == nullptr || request_.job->layers.empty())
      return floats_of(dtype_of(type_)).file_type;
    if (request_.job->scheme) return gguf_file_type(request_.job->scheme->name);
    std::map<std::uint32_t, Index> bytes;
    for (const GgufTensor& tensor : listed_) bytes[tensor.type] += tensor.bytes;
    const auto most = std::ranges::max_element(
        block_codecs(), {}, [&](const BlockCodec& codec) { return bytes[codec.id]; });
    return gguf_file_type(most->name);
  }

  [[nodiscard]] Coded take(const GgufEntry& entry, const std::string& part) {
    auto found = left_.extract(part);
    if (found.empty() || found.mapped().shape() != entry.shape)
      static_cast<void>(source_.at(part, entry.shape));
    Coded tensor = std::move(found.mapped());
    if (tensor.codec == nullptr && !float_type_of(tensor.data.dtype)) {
      throw InputError(tensor.data.file, "tensor '" + part + "' does not hold floats",
                       "use the model's dense original");
    }
    if (tensor.codec == nullptr) {
      tensor.data = entry.is_matrix() ? cast(tensor.data, type_, part)
                                      : revalued_for_gguf(entry, tensor.data, false);
    }
    tensor.data = reordered_for_gguf(entry, tensor.data, false);
    return tensor;
  }

  void add(const std::string& name, const std::vector<Index>& shape, const Coded& tensor) {
    listed_.push_back({name,
                       tensor.codec != nullptr ? tensor.codec->id : floats_of(tensor.data.dtype).id,
                       shape, tensor.data.bytes()});
    data_.emplace_back(name, tensor.data);
    types_.insert(tensor.type());
  }

  // llama.cpp multiplies queries by the keys' half, and so wants that transposed.
  void add_latent(const GgufEntry& entry, const LazyTensor& matrix) {
    const Index step = matrix.rows() / entry.heads;
    std::vector<LazyTensor> keys;
    std::vector<LazyTensor> values;
    for (Index first = 0; first < matrix.rows(); first += step) {
      keys.push_back(transposed(rows_of(matrix, {first, first + entry.key_rows})));
      values.push_back(rows_of(matrix, {first + entry.key_rows, first + step}));
    }
    const std::string prefix = module_of(entry.name);
    const Index rank = matrix.row_size();
    add(prefix + ".attn_k_b.weight", {entry.heads, rank, entry.key_rows}, {stack_rows(keys)});
    add(prefix + ".attn_v_b.weight", {entry.heads, step - entry.key_rows, rank},
        {stack_rows(values)});
  }

  void add(const GgufEntry& entry) {
    const Coded first = take(entry, entry.parts.front());
    if (entry.is_latent()) return add_latent(entry, first.data);
    std::vector parts{first.data};
    for (const std::string& name : std::span(entry.parts).subspan(1)) {
      const Coded part = take(entry, name);
      parts.push_back(part.data);
      if (part.type() == first.type()) continue;
      throw InputError(request_.job != nullptr ? request_.job->name : source_.folder.string(),
                       fmt::format("makes {} {} and {} {}, and GGUF holds both in one tensor",
                                   entry.parts.front(), first.type(), name, part.type()),
                       "treat that layer alike in all of a block's experts");
    }
    add(entry.name, entry.stored_shape(), {stack_rows(std::move(parts)), first.codec});
  }

  [[nodiscard]] std::vector<Range> cut_into_splits() const {
    std::vector<Range> splits(1);
    Index bytes = 0;
    for (const GgufTensor& tensor : listed_) {
      // `convert` writes the one file that it was asked for.
      if (request_.job != nullptr && bytes > 0 && bytes + tensor.bytes > request_.max_shard_bytes &&
          std::ssize(splits) < kMostSplits) {
        splits.push_back({splits.back().end, splits.back().end});
        bytes = 0;
      }
      bytes += tensor.bytes;
      ++splits.back().end;
    }
    return splits;
  }

  [[nodiscard]] ExportedFile make_file(Range own, std::size_t number, std::size_t count) {
    Json keys = std::exchange(keys_, Json::object());
    if (count > 1)
      keys.update(
          {{"split.no", number}, {"split.count", count}, {"split.tensors.count", listed_.size()}});
    return {
        .name = count > 1 ? fmt::format("model-{:05}-of-{:05}.gguf", number + 1, count) : kGgufName,
        .container = Container::kGguf,
        .tensors = {data_.begin() + own.begin, data_.begin() + own.end},
        .header = make_gguf_header(keys, {listed_.begin() + own.begin, listed_.begin() + own.end})};
  }

  ModelTensors source_;
  const ExportRequest& request_;
  const GgufArchitecture& kind_;
  FloatType type_;
  /// The source's tensors that have no place yet, by the names of the dense ones.
  std::map<std::string, Coded> left_;
  Json keys_;
  std::vector<GgufTensor> listed_;
  NamedTensors data_;
  std::set<std::string> types_;
};

}  // namespace

LastPassInput check_gguf_job(const ExportRequest& request) {
  const FormatJob& job = *request.job;
  if (!job.fp8_kv_cache) return LastPassInput::kShards;
  throw InputError(job.name, "has 'kv_cache', and GGUF holds no scales for one",
                   "remove it, and choose the cache's type with llama.cpp's --cache-type-k");
}

Exported export_gguf(const ModelTensors& model, const ExportRequest& request) {
  return GgufWriter(model, request).write();
}

}  // namespace shardpress
