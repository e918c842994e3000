#include "models/family.h"

#include <algorithm>
#include <array>

namespace shardpress {

extern const Family kLlama, kMistral, kQwen2, kQwen3, kGpt2, kMixtral, kQwen3Moe, kErnie, kErnieMoe,
    kDeepseek, kGlm, kGlm4, kChatglm, kGemma3, kGraniteMoe;

std::span<const Family* const> families() {
  static constexpr std::array kFamilies{&kLlama,   &kMistral,  &kQwen2,   &kQwen3,    &kGpt2,
                                        &kMixtral, &kQwen3Moe, &kErnie,   &kErnieMoe, &kDeepseek,
                                        &kGlm,     &kGlm4,     &kChatglm, &kGemma3,   &kGraniteMoe};
  return kFamilies;
}

const Family* find_family(const Fields& config) {
  const std::span all = families();
  const auto found = std::ranges::find(all, config.text("model_type", ""), &Family::model_type);
  return found == all.end() ? nullptr : *found;
}

}  // namespace shardpress
