#include "plan/engine_check.h"

#include <fmt/format.h>

#include "base/strings.h"
#include "plan/resolve.h"

namespace shardpress {
namespace {

// The engines that `engine: auto` answers to.
std::vector<Engine> usual_engines(const Job& job) {
  if (!job.format->has_last_pass() && !job.format->engines.empty()) return job.format->engines;
  return {Engine::kTransformers, Engine::kVllm};
}

std::vector<Engine> engines_of(const Job& job) {
  if (const std::optional<Engine> engine = engine_named(job.engine)) return {*engine};
  return usual_engines(job);
}

EngineVerdicts verdicts_of(const Job& job, const StoredModel& model, const Plan& plan,
                           const Declaration& declaration) {
  OutputTraits traits = traits_of(job, model, plan);
  traits.merges_experts = declaration.merges_experts();
  EngineVerdicts verdicts;
  for (const Engine engine : kEngines)
    verdicts[engine] = verdict_of(engine, declaration.facts(), traits);
  verdicts[Engine::kLlamaCpp] = {Loading::kFails, "any format but gguf"};
  return verdicts;
}

bool is_unusable(const EngineVerdict& verdict) {
  return verdict.loading == Loading::kMisreads ||
         (verdict.loading == Loading::kFails && !verdict.loads_somewhere);
}

// The first engine on whose account the job is refused.
std::optional<Engine> find_objector(const Job& job, const EngineVerdicts& verdicts) {
  if (const std::optional<Engine> engine = engine_named(job.engine))
    return is_unusable(verdicts.at(*engine)) ? engine : std::nullopt;
  for (const Engine engine : usual_engines(job)) {
    if (job.engine == "auto" && verdicts.at(engine).loading == Loading::kMisreads) return engine;
  }
  return std::nullopt;
}

// W4A16 and FP8_DYNAMIC suit nearly any shape, and NVFP4A16 any that another FP4 scheme does.
std::vector<const char*> schemes_to_offer(const Method& method) {
  std::vector schemes{"W4A16", "FP8_DYNAMIC"};
  if (method.quantization && method.quantization->scheme.weights.grid == fp4_grid())
    schemes.insert(schemes.begin(), "NVFP4A16");
  return schemes;
}

Plan with_scheme(const Plan& plan, const char* scheme) {
  Plan other{
      .method = plan.method,
      .storage = plan.storage == Storage::kModelOpt ? plan.storage : Storage::kCompressedTensors};
  other.method.quantization = Quantization{scheme_named(scheme)};
  other.method.overrides.clear();
  other.method.overridden.clear();
  return other;
}

std::string find_remedy(const Job& job, const StoredModel& model, const Plan& plan,
                        const Declaration& declaration, const EngineVerdicts& verdicts,
                        Engine objector) {
  std::vector<std::string> ways;
  // No scheme helps a layer that the engine needs dense, or does not find.
  const bool is_about_layer = declaration.read_back(job, plan.config).contains(objector);
  if (is_about_layer) ways.emplace_back("leave that layer dense, by 'include' or 'ignore'");
  const bool has_codes =
      plan.storage != Storage::kDense && plan.method.quantizes() && !is_about_layer;
  const bool is_plain = job.format->storage != Storage::kNativeFp8 &&
                        plan.method.overrides.empty() && plan.method.quantization &&
                        !plan.method.quantization->group_size;
  for (const char* scheme : schemes_to_offer(plan.method)) {
    if (!has_codes || job.format->bitmask ||
        (is_plain && plan.method.quantization->scheme.name == scheme))
      continue;
    const EngineVerdicts others = verdicts_of(job, model, with_scheme(plan, scheme), declaration);
    if (find_objector(job, others) || is_unusable(others.at(objector))) continue;
    ways.push_back(is_plain && !plan.method.quantization->needs().held_out
                       ? fmt::format("use --set quantize.scheme={}", scheme)
                       : fmt::format("use the scheme {} alone", scheme));
  }
  for (const Engine engine : usual_engines(job)) {
    const EngineVerdict& verdict = verdicts.at(engine);
    if (is_unusable(verdict)) continue;
    ways.push_back(fmt::format("use --engine {}{}", key_of(engine),
                               verdict.loading == Loading::kLoads ? ", which loads it"
                               : verdict.loads_somewhere          ? ", which loads it on some GPUs"
                                                                  : ", which is untested"));
  }
  if (plan.storage == Storage::kModelOpt && objector != Engine::kTrtllm)
    ways.emplace_back("use the format compressed-tensors");
  ways.emplace_back("use --engine any to write it unchecked");
  return join(ways, "; or ");
}

}  // namespace

EngineVerdicts check_engines(const Job& job, const StoredModel& model, const Plan& plan,
                             const Declaration& declaration, Log& log) {
  EngineVerdicts verdicts = verdicts_of(job, model, plan, declaration);
  for (const auto& [engine, verdict] : declaration.read_back(job, plan.config))
    worsen(verdicts.at(engine), verdict);
  if (job.format->bitmask && !engine_named(job.engine)) return verdicts;

  if (const std::optional<Engine> objector = find_objector(job, verdicts)) {
    if (objector == Engine::kLlamaCpp)
      throw InputError(job.name, "llama.cpp reads only the format gguf",
                       "remove 'engine' or 'format'");
    throw InputError(job.model, describe(*objector, verdicts.at(*objector)),
                     find_remedy(job, model, plan, declaration, verdicts, *objector));
  }
  for (const Engine engine : usual_engines(job)) {
    const EngineVerdict& verdict = verdicts.at(engine);
    if (job.engine != "auto" || !is_unusable(verdict) || verdict.lacks_model) continue;
    warn_or_refuse(job, describe(engine, verdict),
                   find_remedy(job, model, plan, declaration, verdicts, engine), log);
  }
  return verdicts;
}

std::vector<std::string> explain_engines(const Job& job, const EngineVerdicts& verdicts) {
  std::vector<std::string> sentences;
  for (const Engine engine : engines_of(job)) {
    const EngineVerdict& verdict = verdicts.at(engine);
    if (verdict.loading != Loading::kLoads) sentences.push_back(describe(engine, verdict));
  }
  return sentences;
}

bool loads_as_well(const Job& job, const StoredModel& model, const Plan& plan, const Plan& other) {
  const Declaration declaration(job, model, plan.facts, other, plan_tensors(model, other));
  const EngineVerdicts verdicts = verdicts_of(job, model, other, declaration);
  return std::ranges::all_of(engines_of(job), [&](Engine engine) {
    return verdicts.at(engine).loading <=
           std::max(plan.engines.at(engine).loading, Loading::kUntested);
  });
}

EngineTrials::EngineTrials(const Job& job, const StoredModel& model, const Plan& plan)
    : job_(job),
      model_(model),
      declaration_(job, model, plan.facts, plan, plan_tensors(model, plan)) {}

bool EngineTrials::allow(const Method& method, const Method& usual, Loading tolerated) const {
  if (job_.engine == "any") return true;
  const auto verdicts_for = [&](const Method& each) {
    return verdicts_of(job_, model_, {each, Storage::kCompressedTensors}, declaration_);
  };
  const EngineVerdicts own = verdicts_for(method);
  const EngineVerdicts before = verdicts_for(usual);
  return std::ranges::all_of(engines_of(job_), [&](Engine engine) {
    return own.at(engine).loading <= std::max(before.at(engine).loading, tolerated);
  });
}

std::optional<std::string> EngineTrials::objection(const Method& method) const {
  const EngineVerdicts verdicts =
      verdicts_of(job_, model_, {method, Storage::kCompressedTensors}, declaration_);
  const std::optional<Engine> engine = find_objector(job_, verdicts);
  return engine ? std::optional(describe(*engine, verdicts.at(*engine))) : std::nullopt;
}

std::optional<Engine> serving_engine(const Job& job, const EngineVerdicts& verdicts) {
  if (const std::optional<Engine> engine = engine_named(job.engine)) return engine;
  for (const Loading loading : {Loading::kLoads, Loading::kUntested}) {
    for (const Engine engine : {Engine::kVllm, Engine::kTransformers, Engine::kTrtllm}) {
      if (verdicts.at(engine).loading == loading &&
          std::ranges::count(usual_engines(job), engine) > 0)
        return engine;
    }
  }
  return std::nullopt;
}

EngineVerdicts check_last_pass_engines(const Job& job, const Exported& exported) {
  const std::string format = "the format " + std::string(job.format->name);
  EngineVerdicts verdicts;
  for (const Engine engine : kEngines) {
    const bool reads = std::ranges::count(job.format->engines, engine) > 0;
    EngineVerdict& verdict =
        verdicts[engine] = {reads ? Loading::kUntested : Loading::kFails, format};
    if (!reads || exported.traits.empty()) continue;
    verdict = {Loading::kLoads};
    for (const std::string& trait : exported.traits) {
      EngineVerdict own = look_up_format(job.format->name, trait, engine);
      if (own.loading != Loading::kLoads) own.reason = fmt::format("{} in {}", trait, format);
      worsen(verdict, own);
    }
  }
  const std::optional<Engine> engine = engine_named(job.engine);
  if (!engine || !is_unusable(verdicts.at(*engine))) return verdicts;
  throw InputError(job.name, title_of(*engine) + " does not read " + verdicts.at(*engine).reason,
                   "remove 'engine', or choose another format or scheme");
}

}  // namespace shardpress
