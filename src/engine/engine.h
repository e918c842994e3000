#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace shardpress {

/// The programs that load an output.
enum class Engine : std::uint8_t { kTransformers, kVllm, kSglang, kTrtllm, kLlamaCpp };
inline constexpr std::array kEngines{Engine::kTransformers, Engine::kVllm, Engine::kSglang,
                                     Engine::kTrtllm, Engine::kLlamaCpp};

/// The engine's name in a job or a report, such as "vllm".
[[nodiscard]] std::string key_of(Engine engine);
/// The engine's name in prose, such as "vLLM".
[[nodiscard]] std::string title_of(Engine engine);
/// The inverse of `key_of`. Returns nothing for "auto" and "any".
[[nodiscard]] std::optional<Engine> engine_named(std::string_view key);

/// What an engine does with an output, from the best to the worst.
enum class Loading : std::uint8_t { kLoads, kUntested, kFails, kMisreads };

[[nodiscard]] std::string key_of(Loading loading);
[[nodiscard]] Loading loading_named(std::string_view key);

struct EngineVerdict {
  Loading loading = Loading::kUntested;
  /// What the engine fails on or misreads, or what was not tested.
  std::string reason;
  /// The engine fails on some GPUs, and loads the output on others.
  bool loads_somewhere = false;
  /// The engine fails on the source model too, so that no job could do better.
  bool lacks_model = false;
};
using EngineVerdicts = std::map<Engine, EngineVerdict>;

/// One verdict as a sentence, such as "vLLM fails on W4A8 (...)".
[[nodiscard]] std::string describe(Engine engine, const EngineVerdict& verdict);
/// All verdicts in a line, such as "transformers loads, vllm loads, sglang untested, trtllm fails".
[[nodiscard]] std::string describe(const EngineVerdicts& verdicts);
/// The verdicts as they appear under `engines` in a report or a plan.
[[nodiscard]] std::map<std::string, std::string> by_key(const EngineVerdicts& verdicts);

}  // namespace shardpress
