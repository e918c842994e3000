#include "formats/gguf/tensor_table.h"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "io/shape.h"
#include "models/tensor_names.h"

namespace shardpress {

namespace {

using Renames = std::map<std::string_view, std::string_view>;

// The modules of a block. "mlp" stands for any name of the MLP or mixture, and "*" for an expert.
const Renames& gguf_modules() {
  static const Renames all{{"input_layernorm", "attn_norm"},
                           {"pre_feedforward_layernorm", "ffn_norm"},
                           {"post_feedforward_layernorm", "post_ffw_norm"},
                           {"self_attn.q_proj", "attn_q"},
                           {"self_attn.k_proj", "attn_k"},
                           {"self_attn.v_proj", "attn_v"},
                           {"self_attn.o_proj", "attn_output"},
                           {"self_attn.q_norm", "attn_q_norm"},
                           {"self_attn.k_norm", "attn_k_norm"},
                           {"self_attn.q_a_proj", "attn_q_a"},
                           {"self_attn.q_a_layernorm", "attn_q_a_norm"},
                           {"self_attn.q_b_proj", "attn_q_b"},
                           {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
                           {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
                           {"linear_attn.in_proj_qkv", "attn_qkv"},
                           {"linear_attn.in_proj_z", "attn_gate"},
                           {"linear_attn.in_proj_a", "ssm_alpha"},
                           {"linear_attn.in_proj_b", "ssm_beta"},
                           {"linear_attn.out_proj", "ssm_out"},
                           {"linear_attn.norm", "ssm_norm"},
                           {"linear_attn.conv1d", "ssm_conv1d"},
                           {"mlp.gate_proj", "ffn_gate"},
                           {"mlp.up_proj", "ffn_up"},
                           {"mlp.down_proj", "ffn_down"},
                           {"mlp.gate", "ffn_gate_inp"},
                           {"mlp.router", "ffn_gate_inp"},
                           {"mlp.router.layer", "ffn_gate_inp"},
                           {"mlp.experts.*.gate_proj", "ffn_gate_exps"},
                           {"mlp.experts.*.up_proj", "ffn_up_exps"},
                           {"mlp.experts.*.down_proj", "ffn_down_exps"},
                           {"mlp.experts.*.w1", "ffn_gate_exps"},
                           {"mlp.experts.*.w3", "ffn_up_exps"},
                           {"mlp.experts.*.w2", "ffn_down_exps"},
                           {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
                           {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
                           {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
                           {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
                           {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
                           {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
                           {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"}};
  return all;
}

// Empty if the tensor has none.
std::string name_in_gguf_block(const GgufArchitecture& kind, std::string name) {
  static const Renames whole{{"self_attn.sinks", "attn_sinks.weight"},
                             {"self_attn.kv_b_proj.weight", "attn_kv_b"},
                             {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
                             {"linear_attn.dt_bias", "ssm_dt.bias"},
                             {"linear_attn.A_log", "ssm_a"}};
  if (name.starts_with("block_sparse_moe.")) name.replace(0, name.find('.'), "mlp");
  if (const auto found = whole.find(name); found != whole.end()) return std::string(found->second);
  const std::string module = without_numbers(module_of(name));
  const std::string suffix = name.substr(name.rfind('.'));
  if (module == "post_attention_layernorm") return kind.second_norm + suffix;
  const auto found = gguf_modules().find(module);
  return found == gguf_modules().end() ? "" : std::string(found->second) + suffix;
}

// Reads `count` runs of `size` numbers from `first` on as a matrix of `height` rows, transposed.
void append_transposed(std::vector<Index>& order, Index count, Index height, Index size) {
  const Index first = std::ssize(order);
  for (Index run = 0; run < count; ++run) {
    const Index source = run % height * (count / height) + run / height;
    for (Index i = 0; i < size; ++i) order.push_back(first + source * size + i);
  }
}

// llama.cpp gives value head h the key head h mod K, where the source has each key head's together.
void order_value_heads(const ScanOp& scan, std::string_view name, GgufEntry& entry) {
  if (scan.heads == scan.key_heads || name.starts_with("ssm_norm")) return;
  if (name.starts_with("ssm_out"))
    return append_transposed(entry.column_runs, scan.heads, scan.key_heads, 1);
  const bool has_keys = name.starts_with("attn_qkv") || name.starts_with("ssm_conv1d");
  if (!has_keys && !name.starts_with("ssm_") && !name.starts_with("attn_gate")) return;
  if (has_keys) append_transposed(entry.rows, 1, 1, 2 * scan.keys.rows.count);
  append_transposed(entry.rows, scan.heads, scan.key_heads,
                    (entry.shape.front() - std::ssize(entry.rows)) / scan.heads);
}

void add_rearrangements(const GgufArchitecture& kind, const BlockSpec& block, std::string_view name,
                        GgufEntry& entry) {
  entry.is_stacked = name.find("_exps.") != std::string_view::npos;
  entry.is_decay = name == "ssm_a";
  if (const auto* scan = std::get_if<ScanOp>(&block.sites.front().then))
    return order_value_heads(*scan, name, entry);
  const AttentionOp& attention = *block.attention();
  if (name == "attn_kv_b") {
    entry.heads = attention.heads;
    entry.key_rows = attention.keys.count / attention.heads;
  }
  if (!kind.pairs_neighbours || !(name.starts_with("attn_q.") || name.starts_with("attn_k.")))
    return;
  while (std::ssize(entry.rows) < entry.shape.front())
    append_transposed(entry.rows, attention.head_size, 2, 1);
}

std::vector<Index> inverse_order(const std::vector<Index>& order) {
  std::vector<Index> inverse(order.size());
  for (std::size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<Index>(i);
  return inverse;
}

LazyTensor with_rows_from(const LazyTensor& tensor, std::vector<Index> order) {
  return tensor.derived_by_rows(
      tensor.dtype, tensor.shape, 1, [tensor, order = std::move(order)](Range rows) {
        Bytes bytes;
        for (Index row = rows.begin, end = row; row < rows.end; row = end) {
          while (end < rows.end && order[end] == order[row] + end - row) ++end;
          const Bytes run = tensor.read_rows({order[row], order[row] + end - row});
          bytes.insert(bytes.end(), run.begin(), run.end());
        }
        return bytes;
      });
}

LazyTensor with_column_runs_from(const LazyTensor& matrix, std::vector<Index> order) {
  return matrix.derived_by_rows(
      matrix.dtype, matrix.shape, 1, [matrix, order = std::move(order)](Range rows) {
        const Bytes from = matrix.read_rows(rows);
        const Index runs = std::ssize(order);
        const Index size = std::ssize(from) / rows.size() / runs;
        Bytes bytes(from.size());
        for (Index i = 0; i < rows.size() * runs; ++i)
          std::memcpy(&bytes[i * size], &from[(i / runs * runs + order[i % runs]) * size], size);
        return bytes;
      });
}

}  // namespace

bool GgufEntry::is_matrix() const {
  return shape.size() == 2 && name.find("ffn_gate_inp") == std::string::npos;
}

std::vector<Index> GgufEntry::stored_shape() const {
  std::vector<Index> stored = is_matrix() || shape.size() == 1 ? shape : squeezed(shape);
  if (is_stacked) stored.insert(stored.begin(), std::ssize(parts));
  return stored;
}

std::vector<GgufEntry> list_gguf_entries(const GgufArchitecture& kind, const Architecture& model,
                                         const Path& where) {
  std::vector<TensorShape> tensors = model.other_tensors();
  for (const LinearSpec* linear : model.linears())
    tensors.push_back({linear->weight(), linear->stored_shape()});
  std::ranges::sort(tensors, comes_before, &TensorShape::name);
  std::map<std::string, float> offsets{{model.final_norm.weight(), model.final_norm.gain_offset}};
  for (const BlockSpec& block : model.blocks) {
    for (const NormSpec* norm : block.parts().norms) offsets[norm->weight()] = norm->gain_offset;
  }
  std::map<std::string, std::string> ends{{model.head, "output.weight"},
                                          {model.final_norm.weight(), "output_norm.weight"}};
  ends[model.embedding] = "token_embd.weight";

  std::map<std::pair<Index, std::string>, GgufEntry> entries;
  for (const auto& [name, shape] : tensors) {
    const auto block = std::ranges::find_if(model.blocks, [&name = name](const BlockSpec& each) {
      return !each.is_head && name.starts_with(each.prefix);
    });
    const Index number = block == model.blocks.end() ? -1 : block - model.blocks.begin();
    const std::string own =
        number < 0 ? ends[name] : name_in_gguf_block(kind, name.substr(block->prefix.size()));
    if (own.empty()) {
      throw InputError(where, fmt::format("has '{}', which GGUF's {} lacks", name, kind.name),
                       "choose another format");
    }
    GgufEntry& entry = entries[{number, own}];
    if (entry.parts.empty()) {
      entry = {.name = number < 0 ? own : fmt::format("blk.{}.{}", number, own),
               .shape = shape,
               .block = number,
               .offset = offsets[name]};
      if (number >= 0) add_rearrangements(kind, *block, own, entry);
    }
    if (entry.parts.empty() || entry.is_stacked) entry.parts.push_back(name);
  }
  std::vector<GgufEntry> listed;
  listed.reserve(entries.size());
  for (auto& each : entries) listed.push_back(std::move(each.second));
  return listed;
}

LazyTensor reordered_for_gguf(const GgufEntry& entry, LazyTensor matrix, bool back) {
  const auto directed = [&](const std::vector<Index>& order) {
    return back ? inverse_order(order) : order;
  };
  if (!entry.rows.empty()) matrix = with_rows_from(matrix, directed(entry.rows));
  if (entry.column_runs.empty()) return matrix;
  return with_column_runs_from(matrix, directed(entry.column_runs));
}

LazyTensor revalued_for_gguf(const GgufEntry& entry, const LazyTensor& tensor, bool back) {
  LazyTensor floats = cast(tensor, FloatType::kF32, entry.name);
  if (entry.offset == 0 && !entry.is_decay) return floats;
  return floats.derived(kF32, floats.shape, [floats, back, offset = entry.offset](Range range) {
    std::vector<float> values = widen(floats.read(range), FloatType::kF32);
    for (float& value : values) {
      // In doubles, the library's last bit does not reach a float.
      const double wide = value;
      value = static_cast<float>(offset != 0 ? wide + (back ? -offset : offset)
                                 : back      ? std::log(-wide)
                                             : -std::exp(wide));
    }
    return narrow(values, FloatType::kF32);
  });
}

}  // namespace shardpress
