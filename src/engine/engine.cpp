#include "engine/engine.h"

#include <algorithm>

#include "base/strings.h"

namespace shardpress {
namespace {

constexpr std::array kKeys{"transformers", "vllm", "sglang", "trtllm", "llama.cpp"};
constexpr std::array kTitles{"transformers", "vLLM", "SGLang", "TensorRT-LLM", "llama.cpp"};
constexpr std::array<std::string_view, 4> kLoadings{"loads", "untested", "fails", "misreads"};

}  // namespace

std::string key_of(Engine engine) { return kKeys.at(static_cast<std::size_t>(engine)); }

std::string title_of(Engine engine) { return kTitles.at(static_cast<std::size_t>(engine)); }

std::optional<Engine> engine_named(std::string_view key) {
  const auto* found = std::ranges::find(kKeys, key);
  if (found == kKeys.end()) return std::nullopt;
  return kEngines.at(found - kKeys.begin());
}

std::string key_of(Loading loading) {
  return std::string(kLoadings.at(static_cast<std::size_t>(loading)));
}

Loading loading_named(std::string_view key) {
  const auto* found = std::ranges::find(kLoadings, key);
  return found == kLoadings.end() ? Loading::kUntested
                                  : static_cast<Loading>(found - kLoadings.begin());
}

std::string describe(Engine engine, const EngineVerdict& verdict) {
  constexpr std::array kVerbs{" loads it", " is untested on ", " fails on ", " silently misreads "};
  return title_of(engine) + kVerbs.at(static_cast<std::size_t>(verdict.loading)) + verdict.reason;
}

std::string describe(const EngineVerdicts& verdicts) {
  std::vector<std::string> parts;
  for (const auto& [engine, verdict] : verdicts)
    parts.push_back(key_of(engine) + " " + key_of(verdict.loading));
  return join(parts, ", ");
}

std::map<std::string, std::string> by_key(const EngineVerdicts& verdicts) {
  std::map<std::string, std::string> keys;
  for (const auto& [engine, verdict] : verdicts) keys[key_of(engine)] = key_of(verdict.loading);
  return keys;
}

}  // namespace shardpress
