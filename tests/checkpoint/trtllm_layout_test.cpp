#include "formats/trtllm/trtllm_layout.h"

#include <nlohmann/json.hpp>

#include "support/helpers.h"

namespace shardpress {
namespace {

TEST(TrtMapping, TakesAnyDegreeThatTheHeadsAllow) {
  const Json config{{"model_type", "llama"},    {"vocab_size", 8},
                    {"hidden_size", 4096},      {"intermediate_size", 4096},
                    {"num_hidden_layers", 1},   {"num_attention_heads", 2048},
                    {"num_key_value_heads", 8}, {"max_position_embeddings", 16}};
  const Architecture model = describe_architecture(
      {config, "config.json"}, {.contains = [](const std::string&) { return true; }, .count = 12});
  // An error lists the degrees only up to 1024.
  EXPECT_NO_THROW(TrtMapping{.tp = 2048}.check(model, "model"));
  EXPECT_THROW(TrtMapping{.tp = 4096}.check(model, "model"), InputError);
}

}  // namespace
}  // namespace shardpress
