#include "formats/single_file.h"

#include <fmt/format.h>

#include <array>

#include "io/mindspore_file.h"
#include "io/torch_file.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

constexpr std::string_view kEmbedding = "word_embeddings.weight";
constexpr std::string_view kRotaryTable = "inv_freq";

// Orders names as ChatGLM's state dict does. Other models' names just come in their natural order.
std::string order_key(const std::string& name) {
  constexpr std::array<std::string_view, 12> kOrder{"embedding",
                                                    "rotary_pos_emb",
                                                    "encoder",
                                                    "output_layer",
                                                    "layers",
                                                    "final_layernorm",
                                                    "input_layernorm",
                                                    "self_attention",
                                                    "post_attention_layernorm",
                                                    "mlp",
                                                    "query_key_value",
                                                    "dense_h_to_4h"};
  std::string key;
  for (const std::string_view part : parts_of(name)) {
    const auto* known = std::ranges::find(kOrder, part);
    key += part == "weight"        ? "0"
           : known == kOrder.end() ? std::string(part)
                                   : std::to_string(known - kOrder.begin());
    key += '.';
  }
  return key;
}

bool is_chatglm(const ModelTensors& model) {
  return model.tensors.contains("transformer.encoder.final_layernorm.weight");
}

NamedTensors in_order(const ModelTensors& model) {
  NamedTensors tensors(model.tensors.begin(), model.tensors.end());
  std::ranges::stable_sort(tensors, comes_before, [by_key = is_chatglm(model)](const auto& each) {
    return by_key ? order_key(each.first) : each.first;
  });
  return tensors;
}

[[noreturn]] void refuse_model(const std::string& name, const LazyTensor& tensor,
                               const char* framework) {
  throw InputError(tensor.file,
                   fmt::format("tensor '{}' is {} {}, which a file of {} cannot hold", name,
                               tensor.dtype.name, format_shape(tensor.shape), framework),
                   "choose another format, or remove the tensor");
}

std::string line_for(const std::string& name, const LazyTensor& tensor) {
  return fmt::format("{} torch.Size({}) torch.{}\n", name, format_shape(tensor.shape),
                     torch_type_name(tensor.dtype).value_or("?"));
}

std::string replaced(std::string name, std::string_view part, std::string_view by) {
  const std::size_t at = name.find(part);
  return at == std::string::npos ? name : name.replace(at, part.size(), by);
}

NamedTensors cut_attention(const std::string& name, const LazyTensor& fused,
                           const AttentionOp& attention, const FormatOptions& options) {
  constexpr std::array kNames{"wq", "wk", "wv"};
  std::vector<LazyTensor> parts;
  Index start = 0;
  for (const Index heads : {attention.heads, attention.kv_heads, attention.kv_heads}) {
    const LazyTensor part = rows_of(fused, {start, start + heads * attention.head_size});
    parts.push_back(options.rearrange_rope && parts.size() < 2
                        ? even_rows_first(part, attention.head_size)
                        : part);
    start += part.rows();
  }
  if (options.qkv_concat) return {{name, stack_rows(parts)}};
  NamedTensors tensors;
  for (const LazyTensor& part : parts)
    tensors.emplace_back(replaced(name, "query_key_value", kNames.at(tensors.size())), part);
  return tensors;
}

NamedTensors with_later_names(const NamedTensors& tensors, const ModelTensors& model,
                              const FormatOptions& options) {
  const Architecture architecture = model.describe();
  if (architecture.cannot_run) throw InputError(*architecture.cannot_run);
  std::map<std::string, const Site*> sites;
  for (const BlockSpec& block : architecture.blocks) {
    for (const Site& site : block.sites) {
      if (site.input != kResidual) continue;
      const LinearSpec& linear = site.linears.front();
      static_cast<void>(model.at(linear.weight(), {linear.rows, linear.columns}));
      if (model.tensors.contains(linear.bias()))
        static_cast<void>(model.at(linear.bias(), {linear.rows}));
      sites[linear.weight()] = sites[linear.bias()] = &site;
    }
  }
  NamedTensors renamed;
  for (const auto& [name, tensor] : tensors) {
    const auto site = sites.find(name);
    if (site != sites.end() && std::holds_alternative<AttentionOp>(site->second->then)) {
      std::ranges::move(cut_attention(name, tensor, *architecture.attention(), options),
                        std::back_inserter(renamed));
    } else if (site != sites.end() && !options.mlp_concat) {
      const Index half = tensor.rows() / 2;
      renamed.emplace_back(replaced(name, "dense_h_to_4h", "dense_left"),
                           rows_of(tensor, {0, half}));
      renamed.emplace_back(replaced(name, "dense_h_to_4h", "dense_right"),
                           rows_of(tensor, {half, 2 * half}));
    } else if (!name.ends_with(kRotaryTable)) {
      renamed.emplace_back(replaced(name, kEmbedding, "embedding_weight"), tensor);
    }
  }
  return renamed;
}

}  // namespace

Exported export_torch(const ModelTensors& model, const ExportRequest& request) {
  Exported exported{.files = {{request.name, Container::kTorch, in_order(model)}}};
  for (const auto& [own, tensor] : model.tensors) {
    if (!torch_type_name(tensor.dtype)) refuse_model(own, tensor, "PyTorch");
  }
  return exported;
}

Exported export_mindspore(const ModelTensors& model, const ExportRequest& request) {
  const FormatOptions& options = request.options;
  std::optional<FloatType> type = request.cast;
  if (is_chatglm(model)) type = type.value_or(FloatType::kF16);
  if (options.later_names && model.fields().text("model_type", "") != "chatglm") {
    throw InputError(model.folder,
                     "has no config.json of ChatGLM, the one model whose later names are known",
                     "leave the option 'names' out");
  }
  NamedTensors tensors = in_order(model);
  Exported exported;
  for (auto& [own, tensor] : tensors) {
    if (!own.ends_with(kRotaryTable)) exported.texts["pt_ckpt.txt"] += line_for(own, tensor);
    if (type && float_type_of(tensor.dtype)) tensor = cast(tensor, *type, own);
    if (!mindspore_holds({own, tensor.dtype, tensor.shape})) refuse_model(own, tensor, "MindSpore");
    if (is_chatglm(model) && !options.later_names)
      own = replaced(own, kEmbedding, "embedding_table");
  }
  if (options.later_names) tensors = with_later_names(tensors, model, options);
  for (const auto& [own, tensor] : tensors)
    exported.texts["check_pt_ckpt.txt"] += line_for(own, tensor);
  exported.files.push_back(
      {request.name, options.crc ? Container::kMindSporeWithCrc : Container::kMindSpore, tensors});
  return exported;
}

bool is_listing(std::string_view text) {
  return text.substr(0, text.find('\n')).find(" torch.Size([") != std::string_view::npos;
}

}  // namespace shardpress
