#include <fmt/format.h>

#include "checkpoint/stored_model.h"
#include "support/helpers.h"
#include "support/random.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class DamagedModel : public testing::Test {
 protected:
  void add_weights(const std::string& name, const std::vector<TensorSpec>& tensors) const {
    Index bytes = 0;
    for (const TensorSpec& tensor : tensors) bytes += tensor.bytes();
    const Path file = folder_.add(name, make_safetensors_header(tensors));
    fs::resize_file(file, fs::file_size(file) + bytes);
  }

  /// A model in the folder "model", whose index places the tensor "w" in `file`.
  [[nodiscard]] Checkpoint open_indexed(const std::string& file) const {
    fs::create_directories(folder_.path() / "model");
    folder_.add("model/config.json", "{}");
    folder_.add(std::string("model/") + kIndexName, R"({"weight_map": {"w": ")" + file + "\"}}");
    return Checkpoint({folder_.path() / "model"});
  }

  /// Why a model with these members of its config cannot be run.
  [[nodiscard]] std::string refusal(const std::string& members,
                                    const std::vector<TensorSpec>& tensors) const {
    folder_.add(kConfigName, "{" + members + "}");
    add_weights(kSingleFileName, tensors);
    return refusal_of([&] { return StoredModel(folder_.path()).architecture().hidden; });
  }

  TemporaryFolder folder_;
};

TEST_F(DamagedModel, AnIndexCannotLeaveItsFolder) {
  add_weights("outside", {{"w", kF32, {1}}});
  fs::create_directories(folder_.path() / "model/in");
  add_weights("model/inside", {{"w", kF32, {1}}});
  for (const std::string& file :
       {(folder_.path() / "outside").string(), std::string("in/../inside"),
        std::string(R"(inside\u0000.txt)"), std::string()}) {
    EXPECT_THAT(refusal_of([&] { return open_indexed(file); }), HasSubstr("points outside"))
        << file;
  }
  for_seeds(50, [&](Random& random) {
    const std::string file = random.text(4, {"./", "in/", "../", "/", "model/"}) + "../outside";
    EXPECT_THAT(refusal_of([&] { return open_indexed(file); }), HasSubstr("points outside"))
        << file;
  });
}

TEST_F(DamagedModel, AnIndexMayNameALinkOrAFileInAFolder) {
  add_weights("blob", {{"w", kF32, {3}}});
  fs::create_directories(folder_.path() / "model/in");
  fs::create_symlink("../../blob", folder_.path() / "model/in/a..b");
  EXPECT_EQ(open_indexed("./in/a..b").tensor("w").bytes(), 12);
}

TEST_F(DamagedModel, HugeCountsInTheConfigAreNamed) {
  std::vector<TensorSpec> tensors;
  tensors.reserve(20);
  for (int i = 0; i < 20; ++i) tensors.push_back({std::to_string(i), kF32, {1}});
  // Of two members with one key, the later counts.
  const std::string usual = R"("hidden_size": 8, "num_attention_heads": 8, "num_key_value_heads": 8,
      "head_dim": 8, "vocab_size": 8, "padded_vocab_size": 8, "intermediate_size": 8,
      "num_hidden_layers": 4, "n_routed_experts": 16, )";
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("llama", "num_hidden_layers": 4097)", "'num_hidden_layers' exceeds the limit of 4096"},
      {R"("llama", "num_attention_heads": 65544)", "exceeds the limit of 65536 heads"},
      {R"("other", "num_attention_heads": 2147483647)", "exceeds the limit of 65536 heads"},
      {R"("llama", "head_dim": 4098)", "'head_dim' exceeds the limit of 4096"},
      {R"("chatglm", "kv_channels": 2147483647)", "'kv_channels' exceeds the limit of 4096"},
      {R"("deepseek_v3", "qk_rope_head_dim": 2147483646)", "'qk_rope_head_dim' exceeds"},
      {R"("deepseek_v3", "v_head_dim": 2147483647)", "'v_head_dim' exceeds"},
      {R"("deepseek_v3", "n_shared_experts": 9223372036854775807)", "4096 shared experts"},
      {R"("ernie4_5_moe", "moe_num_shared_experts": 4097)", "4096 shared experts"},
      {R"("mixtral", "num_local_experts": 6)", "6 experts, and the weights hold fewer"}};
  for (const auto& [members, cause] : cases) {
    EXPECT_THAT(refusal(fmt::format(R"({} "model_type": {})", usual, members), tensors),
                HasSubstr(cause));
  }
}

TEST_F(DamagedModel, FusedExpertsCountAsTensors) {
  EXPECT_THAT(refusal(R"("model_type": "mixtral")",
                      {{"model.layers.0.mlp.experts.gate_up_proj", kBF16, {500'000, 2, 1}}}),
              HasSubstr("exceeds the limit of 1000000 tensors"));
}

TEST_F(DamagedModel, ALayerWithBothKindsOfScaleIsNamed) {
  EXPECT_THAT(
      refusal(R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2]})",
              {{"a.weight", kF8E4M3, {2, 2}},
               {"a.weight_scale", kF32, {1, 1}},
               {"a.weight_scale_inv", kF32, {1, 1}}}),
      HasSubstr("'a.weight_scale' is part of a compressed weight"));
}

TEST_F(DamagedModel, ABlockMayHaveTheLargestNumber) {
  folder_.add(kConfigName, "{}");
  add_weights(kSingleFileName, {{"layers.9223372036854775807.fc1.weight", kF32, {2, 2}}});
  EXPECT_FALSE(StoredModel(folder_.path()).inventory().sets.at(0).on_request);
}

}  // namespace
}  // namespace shardpress
