#include "models/family.h"

#include <algorithm>
#include <array>

namespace shardpress {

extern const Family kLlama, kMistral, kQwen2, kQwen3, kGpt2, kMixtral, kQwen3Moe, kErnie, kErnieMoe,
    kDeepseek, kGlm, kGlm4, kChatglm, kDeepseekV32, kDeepseekV4, kGemma2, kGemma3, kGemma4,
    kGemma4Unified, kGlm4Moe, kGlm4MoeLite, kGlm5Next, kGlmMoeDsa, kGptOss, kGranite, kGraniteMoe,
    kGraniteHybrid, kKimiK2, kKimiLinear, kLlama4, kMinimaxM2, kMinimaxM3, kMinistral3, kMistral4,
    kMuseGlimmer, kNemotronH, kOlmo2, kOlmo3, kPhi3, kQwen25Vl, kQwen2Moe, kQwen35, kQwen35Moe,
    kQwen3Next, kQwen3Vl, kQwen3VlMoe, kQwen4, kSmolLm3, kStep35, kStep37;

std::span<const Family* const> families() {
  static constexpr std::array kFamilies{
      &kLlama,         &kMistral,     &kQwen2,         &kQwen3,      &kGpt2,        &kMixtral,
      &kQwen3Moe,      &kErnie,       &kErnieMoe,      &kDeepseek,   &kGlm,         &kGlm4,
      &kChatglm,       &kDeepseekV32, &kDeepseekV4,    &kGemma2,     &kGemma3,      &kGemma4,
      &kGemma4Unified, &kGlm4Moe,     &kGlm4MoeLite,   &kGlm5Next,   &kGlmMoeDsa,   &kGptOss,
      &kGranite,       &kGraniteMoe,  &kGraniteHybrid, &kKimiK2,     &kKimiLinear,  &kLlama4,
      &kMinimaxM2,     &kMinimaxM3,   &kMinistral3,    &kMistral4,   &kMuseGlimmer, &kNemotronH,
      &kOlmo2,         &kOlmo3,       &kPhi3,          &kQwen25Vl,   &kQwen2Moe,    &kQwen35,
      &kQwen35Moe,     &kQwen3Next,   &kQwen3Vl,       &kQwen3VlMoe, &kQwen4,       &kSmolLm3,
      &kStep35,        &kStep37};
  return kFamilies;
}

const Family* family_named(std::string_view model_type) {
  constexpr std::string_view kNested = "_text";
  if (model_type.ends_with(kNested)) model_type.remove_suffix(kNested.size());
  const std::span all = families();
  const auto found = std::ranges::find(all, model_type, &Family::model_type);
  return found == all.end() ? nullptr : *found;
}

}  // namespace shardpress
