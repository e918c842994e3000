#include "selftest/tiny_model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "io/safetensors.h"

namespace shardpress::selftest {
namespace {

constexpr Index kHidden = 96;
constexpr Index kHeads = 4;
constexpr Index kKeyValueHeads = 2;
constexpr Index kWidth = 160;
// Fewer tokens than features make the inputs correlated, as a trained model's are.
constexpr Index kVocabulary = 24;

std::vector<TensorSpec> list_tensors(Index blocks, Index experts) {
  constexpr Index kKeys = kHidden / kHeads * kKeyValueHeads;
  std::vector<TensorSpec> tensors{{"model.embed_tokens.weight", kBF16, {kVocabulary, kHidden}},
                                  {"model.norm.weight", kBF16, {kHidden}},
                                  {"lm_head.weight", kBF16, {kVocabulary, kHidden}}};
  for (Index block = 0; block < blocks; ++block) {
    const auto add = [&](const std::string& module, std::vector<Index> shape) {
      tensors.push_back(
          {fmt::format("model.layers.{}.{}.weight", block, module), kBF16, std::move(shape)});
    };
    add("input_layernorm", {kHidden});
    add("self_attn.q_proj", {kHidden, kHidden});
    add("self_attn.k_proj", {kKeys, kHidden});
    add("self_attn.v_proj", {kKeys, kHidden});
    add("self_attn.o_proj", {kHidden, kHidden});
    add("post_attention_layernorm", {kHidden});
    if (experts > 0) add("block_sparse_moe.gate", {experts, kHidden});
    for (Index expert = 0; expert < experts; ++expert) {
      const std::string prefix = fmt::format("block_sparse_moe.experts.{}.", expert);
      add(prefix + "w1", {kWidth, kHidden});
      add(prefix + "w3", {kWidth, kHidden});
      add(prefix + "w2", {kHidden, kWidth});
    }
    if (experts > 0) continue;
    add("mlp.gate_proj", {kWidth, kHidden});
    add("mlp.up_proj", {kWidth, kHidden});
    add("mlp.down_proj", {kHidden, kWidth});
  }
  return tensors;
}

Table random_weights(Trial& trial, const TensorSpec& tensor) {
  const Index columns = tensor.shape.back();
  if (tensor.shape.size() == 1) return trial.random(1, columns, 0.5, 1.5);
  // A layer's outputs are as large as its inputs.
  const double limit =
      tensor.name.starts_with("model.embed") ? 2 : std::sqrt(3.0 / static_cast<double>(columns));
  return trial.random(tensor.shape.front(), columns, -limit, limit);
}

}  // namespace

void write_tiny_model(Trial& trial, const Path& folder, Index experts) {
  const Index blocks = trial.quick ? 1 : 3;
  std::filesystem::create_directory(folder);
  const std::vector<TensorSpec> tensors = list_tensors(blocks, experts);
  OutputFile file(folder / "model.safetensors");
  const std::string header = make_safetensors_header(tensors);
  file.append(std::as_bytes(std::span(header)));
  for (const TensorSpec& tensor : tensors) {
    const Table weights = random_weights(trial, tensor);
    file.append(
        narrow(std::vector<float>(weights.values.begin(), weights.values.end()), FloatType::kBF16));
  }
  file.commit();
  const std::string family =
      experts > 0 ? fmt::format(R"("model_type": "mixtral", "num_local_experts": {})", experts)
                  : R"("model_type": "llama")";
  write_file(folder / "config.json",
             fmt::format(R"({{{},
  "dtype": "bfloat16", "hidden_size": {}, "intermediate_size": {}, "num_hidden_layers": {},
  "num_attention_heads": {}, "num_key_value_heads": {}, "vocab_size": {}}})",
                         family, kHidden, kWidth, blocks, kHeads, kKeyValueHeads, kVocabulary));
}

void write_tiny_samples(Trial& trial, const Path& file) {
  std::string text;
  for (int i = 0; i < (trial.quick ? 7 : 40); ++i) {
    const Table ids = trial.integers(1, 40 + i * 29 % 43, 0, kVocabulary - 1);
    text += fmt::format("{{\"input_ids\": [{:.0f}]}}\n", fmt::join(ids.values, ", "));
  }
  write_file(file, text);
}

}  // namespace shardpress::selftest
