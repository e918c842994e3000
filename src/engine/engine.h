#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace shardpress {

/// The programs that load an output.
enum class Engine : std::uint8_t { kTransformers, kVllm, kSglang, kTrtllm };
inline constexpr std::array kEngines{Engine::kTransformers, Engine::kVllm, Engine::kSglang,
                                     Engine::kTrtllm};

/// "vllm", as in a job or a report.
[[nodiscard]] std::string key_of(Engine engine);
/// "vLLM".
[[nodiscard]] std::string title_of(Engine engine);
/// Nothing for "auto" and "any".
[[nodiscard]] std::optional<Engine> engine_named(std::string_view key);

/// What an engine does with an output, from the best to the worst.
enum class Loading : std::uint8_t { kLoads, kUntested, kFails, kMisreads };

[[nodiscard]] std::string key_of(Loading loading);
[[nodiscard]] Loading loading_named(std::string_view key);

struct EngineVerdict {
  Loading loading = Loading::kUntested;
  /// What it fails on or misreads, or what was not run.
  std::string reason;
  /// It fails on some GPUs, and loads on others.
  bool loads_somewhere = false;
  /// It fails on the source too, so that no job could do better.
  bool lacks_model = false;
};
using EngineVerdicts = std::map<Engine, EngineVerdict>;

/// "vLLM fails on W4A8 (...)".
[[nodiscard]] std::string describe(Engine engine, const EngineVerdict& verdict);
/// "transformers loads, vllm loads, sglang untested, trtllm fails".
[[nodiscard]] std::string describe(const EngineVerdicts& verdicts);
/// The same as `engines` of a report or a plan.
[[nodiscard]] std::map<std::string, std::string> by_key(const EngineVerdicts& verdicts);

}  // namespace shardpress
