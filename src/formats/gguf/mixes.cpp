#include "formats/gguf/mixes.h"

#include <algorithm>

namespace shardpress {

namespace {

bool is_one_of(std::string_view mix, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, mix) > 0;
}

// As in llama-quantize, these three base types stand for their medium mixes.
std::string_view mix_named(std::string_view scheme) {
  if (scheme == "Q3_K") return "Q3_K_M";
  if (scheme == "Q4_K") return "Q4_K_M";
  if (scheme == "Q5_K") return "Q5_K_M";
  return scheme == "MXFP4" ? "MXFP4_MOE" : scheme;
}

// The first and the last eighth, and every third between them.
bool takes_more_bits(Index number, Index count) {
  return number < count / 8 || number >= 7 * count / 8 || (number - count / 8) % 3 == 2;
}

bool is_tensor(const GgufEntry& entry, std::string_view name) {
  return entry.name.find(name) != std::string::npos;
}

}  // namespace

int gguf_file_type(std::string_view scheme) {
  static const std::map<std::string_view, int> types{
      {"Q4_0", 2},    {"Q4_1", 3},      {"Q8_0", 7},    {"Q5_0", 8},    {"Q5_1", 9},
      {"Q2_K", 10},   {"Q3_K_S", 11},   {"Q3_K_M", 12}, {"Q3_K_L", 13}, {"Q4_K_S", 14},
      {"Q4_K_M", 15}, {"Q5_K_S", 16},   {"Q5_K_M", 17}, {"Q6_K", 18},   {"IQ4_NL", 25},
      {"IQ4_XS", 30}, {"MXFP4_MOE", 38}};
  return types.at(mix_named(scheme));
}

GgufMix::GgufMix(const GgufArchitecture& kind, const Architecture& model,
                 const std::vector<GgufEntry>& entries, bool is_calibrated)
    : blocks_(entries.back().block + 1),
      experts_(model.mixture() != nullptr ? std::ssize(model.mixture()->experts) : 0),
      is_calibrated_(is_calibrated),
      is_tied_(model.head == model.embedding),
      shares_heads_(model.attention()->heads >= 4 * model.attention()->kv_heads),
      is_70b_(blocks_ == 80 && shares_heads_ && is_one_of(kind.name, {"llama", "qwen2"})) {
  for (const GgufEntry& entry : entries) {
    if (is_tensor(entry, "attn_v.weight") || is_tensor(entry, "attn_qkv.weight"))
      values_.emplace(entry.name, values_.size());
  }
}

std::string_view GgufMix::for_values(std::string_view mix, std::string_view base,
                                     Index number) const {
  std::string_view type = base;
  if (mix == "Q2_K") type = shares_heads_ ? "Q4_K" : "Q3_K";
  if (mix == "Q3_K_M") type = number < 2 ? "Q5_K" : "Q4_K";
  if (mix == "Q3_K_L" || (mix == "Q4_K_S" && number < 4) ||
      (mix.starts_with("IQ4") && shares_heads_))
    type = "Q5_K";
  if (is_one_of(mix, {"Q4_K_M", "Q5_K_M"}) && takes_more_bits(number, std::ssize(values_)))
    type = "Q6_K";
  if (is_70b_ && is_one_of(type, {"Q3_K", "Q4_K"})) type = "Q5_K";
  return experts_ == 8 ? "Q8_0" : type;
}

std::string_view GgufMix::for_down(std::string_view mix, std::string_view base, Index block) const {
  if (mix == "Q2_K") return "Q3_K";
  if (mix == "Q3_K_M") return block < blocks_ / 16 ? "Q5_K" : "Q4_K";
  if (mix == "Q3_K_L") return "Q5_K";
  if (is_one_of(mix, {"Q4_K_M", "Q5_K_M"}) && takes_more_bits(block, blocks_)) return "Q6_K";
  if (block >= blocks_ / 8) return base;
  if (mix == "Q4_K_S" || (mix.starts_with("IQ4") && !is_calibrated_)) return "Q5_K";
  if (mix == "Q4_0" && is_calibrated_) return "Q4_1";
  return mix == "Q5_0" && is_calibrated_ ? "Q5_1" : base;
}

std::string_view GgufMix::for_attention_output(std::string_view mix, std::string_view base) const {
  if (experts_ == 8) {
    const bool is_raised =
        is_one_of(mix, {"Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS"});
    return is_raised ? "Q5_K" : base;
  }
  if (mix == "Q2_K") return "Q3_K";
  if (mix == "Q3_K_M") return "Q4_K";
  return mix == "Q3_K_L" ? "Q5_K" : base;
}

const BlockCodec& GgufMix::codec_for(const Scheme& scheme, const GgufEntry& entry) const {
  const std::string_view mix = mix_named(scheme.name);
  const BlockCodec& base = *scheme.weights.blocks;
  std::string_view type = base.name;
  if (mix == "MXFP4_MOE") {
    if (!entry.is_stacked) type = "Q8_0";
  } else if (entry.name == (is_tied_ ? "token_embd.weight" : "output.weight")) {
    type = mix == "Q8_0" || entry.shape.back() % base.weights() != 0 ? "Q8_0" : "Q6_K";
  } else if (values_.contains(entry.name)) {
    type = for_values(mix, type, values_.at(entry.name));
  } else if (is_tensor(entry, "attn_k.weight") && experts_ == 8) {
    type = "Q8_0";
  } else if (is_tensor(entry, "ffn_down")) {
    type = for_down(mix, type, entry.block);
  } else if (is_tensor(entry, "attn_output")) {
    type = for_attention_output(mix, type);
  }
  return *block_codec_named(type);
}

// Where heads change places in the file, a block of 256 could span two. llama.cpp quantizes after
// the move and so keeps its type, and the stand-in then has as many bits as it can.
const BlockCodec* fitting_codec(const BlockCodec& codec, const GgufEntry& entry) {
  static const std::map<std::string_view, std::pair<const char*, const char*>> stand_ins{
      {"Q2_K", {"Q4_0", "IQ4_NL"}}, {"Q3_K", {"Q4_0", "IQ4_NL"}}, {"Q4_K", {"Q5_0", "IQ4_NL"}},
      {"Q5_K", {"Q5_1", "Q5_0"}},   {"Q6_K", {"Q8_0", "Q8_0"}},   {"IQ4_XS", {"IQ4_NL", "IQ4_NL"}}};
  const auto fits = [&](const BlockCodec& each) {
    return entry.columns_in_order() % each.weights() == 0;
  };
  if (fits(codec)) return &codec;
  const auto found = stand_ins.find(codec.name);
  if (found == stand_ins.end()) return nullptr;
  const bool is_moved = entry.shape.back() % codec.weights() == 0;
  const BlockCodec* other =
      block_codec_named(is_moved ? found->second.second : found->second.first);
  return fits(*other) ? other : nullptr;
}

}  // namespace shardpress
