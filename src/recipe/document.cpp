#include "recipe/document.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/private_names.h"
#include "base/strings.h"
#include "output/output_folder.h"
#include "quant/block_codec.h"
#include "recipe/built_in.h"
#include "recipe/llm_compressor/translation.h"
#include "recipe/schema.h"
#include "tensors/side_files.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSeeReference = "correct the job; the manual's jobs.md describes its keys";

bool exists_quietly(const Path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

std::vector<std::string> list_recipes() {
  std::vector<std::string> names;
  for (const auto& recipe : recipes()) names.push_back(recipe.first);
  return names;
}

// The names of the files of data, however they are listed.
std::vector<Json*> data_paths(Json& job) {
  if (!job.contains("/calibration/data"_json_pointer)) return {};
  Json& data = job["calibration"]["data"];
  if (data.is_string()) return {&data};
  std::vector<Json*> paths;
  for (Json& item : data) {
    if (item.is_string() || item.contains("path"))
      paths.push_back(item.is_string() ? &item : &item["path"]);
  }
  return paths;
}

// No shell has seen a path in a job file, or in --set.
void expand_homes(Json& job) {
  const char* home = std::getenv("HOME");
  std::vector<Json*> paths = data_paths(job);
  for (const char* key : {"/model", "/output", "/calibration/statistics", "/eval/data"}) {
    if (const Json::json_pointer place(key); job.contains(place)) paths.push_back(&job[place]);
  }
  for (Json* place : paths) {
    const std::string path = *place;
    if (home != nullptr && path.starts_with("~/")) *place = home + path.substr(1);
  }
}

void anchor_paths(Json& job, const Path& folder) {
  const auto anchor = [&](Json& path) { path = (folder / path.get<std::string>()).string(); };
  if (job.contains("output")) anchor(job["output"]);
  for (Json* path : data_paths(job)) anchor(*path);
  if (job.contains("/calibration/statistics"_json_pointer))
    anchor(job["calibration"]["statistics"]);
  if (job.contains("/eval/data"_json_pointer)) anchor(job["eval"]["data"]);
  if (!job.contains("model")) return;
  // What is nowhere on disk may be a hub name.
  const std::string model = job["model"];
  if (exists_quietly(folder / model) || exists_quietly(model)) anchor(job["model"]);
}

// A record's base names say what a job ran on, not where. A model's could be taken for a hub name.
void forget_base_names(Json& job) {
  const auto is_bare = [](const Json* path) {
    return !Path(path->get<std::string>()).has_parent_path();
  };
  for (const char* key : {"model", "output"}) {
    if (job.contains(key) && is_bare(&job[key])) job.erase(key);
  }
  if (std::ranges::any_of(data_paths(job), is_bare)) job["calibration"].erase("data");
  if (job.contains("/eval/data"_json_pointer) && is_bare(&job["eval"]["data"])) job.erase("eval");
}

bool prefers_later_names(const Json& document) {
  const Json name = document.value("format", Json());
  const OutputFormat* format = name.is_string() ? find_format(name.get<std::string>()) : nullptr;
  return format != nullptr && format->prefers_later_names;
}

// Sets the keys whose default is not what release 0.2.0 did, unless the job has them.
void keep_earlier_behaviour(Json& document) {
  document.emplace("engine", "any");
  if (prefers_later_names(document)) document["format_options"].emplace("names", "early");
}

Json read_document(const std::string& job, std::vector<std::string>& remarks) {
  if (job.empty()) return Json::object();
  if (names_recipe(job)) return Json::parse(recipes().at(lower_case(job)));
  if (!exists_quietly(job)) {
    throw InputError(job, "no such job file or recipe",
                     suggest(Path(job).stem().native(), list_recipes()) +
                         "give a file, or one of the recipes " + recipe_names());
  }
  const JobText text(job, kSeeReference);
  Json document = text.parse();
  if (is_llm_compressor_recipe(document)) {
    RecipeFile file{text, job};
    Json translated = translate_recipe(document, file);
    check_against_schema(translated, job + ", as a job");
    remarks = std::move(file.remarks);
    return translated;
  }
  check_against_schema(document, job, &text);
  expand_homes(document);
  if (is_record_of_output(job)) forget_base_names(document);
  anchor_paths(document, Path(job).parent_path());
  return document;
}

// What an override's section does not inherit, because its own keys contradict it.
std::vector<const char*> displaced_keys(const Json& own, const Json& inherited) {
  if (own.contains("scheme") && own["scheme"] != inherited.value("scheme", Json("W4A16"))) {
    return {"group_size"};
  }
  if (own.contains("pattern")) return {"sparsity", "scope", "owl"};
  if (!own.contains("sparsity")) return {};
  if (inherited.value("scope", "") == "model") return {"scope"};
  return {"pattern", "owl"};
}

// An override takes what it leaves out from its stage's section in `parent`, or else the defaults.
void complete_overrides(Json& document, const Json& parent) {
  if (!document.contains("overrides")) return;
  for (Json& entry : document["overrides"]) {
    for (const char* stage : {"prune", "quantize"}) {
      if (!entry.contains(stage)) continue;
      Json filled = {{stage, parent.value(stage, Json::object())}};
      Json& section = filled[stage];
      for (const char* key : displaced_keys(entry[stage], section)) section.erase(key);
      section.update(entry[stage]);
      fill_defaults(filled);
      entry[stage] = section;
    }
  }
}

// A size needs one method for all layers. A job that has none takes the most accurate, and a recipe
// for mixtures that of its experts. Returns whether it has added error correction.
bool choose_method_for_size(Json& document, bool is_recipe) {
  if (is_recipe && document.contains("overrides")) {
    document["quantize"] = document["overrides"].back().at("quantize");
    document.erase("overrides");
  }
  if (document.contains("quantize")) return false;
  const bool corrects = document.contains("correct");
  Json best = Json::parse(recipes().at("w4a16-best"));
  best["quantize"].erase("scheme");
  best.merge_patch(document);
  document = std::move(best);
  return !corrects;
}

// Such a section would reach the layers that the recipe leaves alone, and none that it names.
void refuse_new_section(const std::string& recipe, const Json& translated, const Json& changed) {
  for (const Json& entry : translated.value("overrides", Json::array())) {
    for (const std::string stage : {"prune", "quantize"}) {
      if (!entry.contains(stage) || translated.contains(stage) || !changed.contains(stage))
        continue;
      throw InputError(recipe, "names its own targets, which --set " + stage + ".KEY cannot reach",
                       "change the recipe itself");
    }
  }
}

// Settings come last, so that they can change the method that a size brings.
Json read_with_settings(const JobRequest& request, std::vector<std::string>& remarks) {
  const auto with_settings = [&](Json document) {
    for (const std::string& setting : request.settings)
      apply_setting(document, setting, "--set " + setting);
    return document;
  };
  Json written = read_document(request.job, remarks);
  Json document = with_settings(written);
  if (!remarks.empty()) refuse_new_section(request.job, written, document);
  if (!document.contains("target_size")) return document;
  const bool adds_correction = choose_method_for_size(written, names_recipe(request.job));
  // Error correction needs the compressed model's inputs.
  if (adds_correction &&
      document.value("/calibration/inputs"_json_pointer, "compressed") != "compressed") {
    written.erase("correct");
    written["calibration"].erase("held_out");
  }
  document = with_settings(std::move(written));
  document.emplace("quantize", Json::object());
  return document;
}

// An engine or a scheme that has one format chooses it, unless the job does.
void choose_format(Json& document) {
  if (document.value("format", "auto") != "auto") return;
  const auto is_for_gguf = [](const Json& holder) {
    const std::string name = holder.value("/quantize/scheme"_json_pointer, "");
    return name != "MXFP4" && gguf_scheme_named(name);
  };
  if (document.value("engine", "") == "llama.cpp" || is_for_gguf(document) ||
      std::ranges::any_of(document.value("overrides", Json::array()), is_for_gguf))
    document["format"] = "gguf";
  const auto quantizes = [](const Json& holder) { return holder.contains("quantize"); };
  if (document.value("engine", "") == "trtllm" &&
      (quantizes(document) ||
       std::ranges::any_of(document.value("overrides", Json::array()), quantizes)))
    document["format"] = "modelopt";
}

// As llama.cpp does, these quantize the head too, and search for scales even without data.
void add_gguf_defaults(Json& document) {
  if (document.value("format", "") != "gguf") return;
  document.emplace("ignore", Json::array());
  const auto complete = [](Json& holder) {
    if (!holder.contains("quantize")) return;
    holder["quantize"].emplace("scheme", "Q4_K_M");
    holder["quantize"].emplace("scales", "mse");
  };
  const bool has_size_of_mix = document.value("target_size", Json()) == "mix";
  // The scheme of a size's recipe only holds the place of those that the survey will choose.
  if (document.contains("target_size") && !has_size_of_mix) document["quantize"].erase("scheme");
  // One type for all layers leaves a survey nothing to choose.
  if (has_size_of_mix && document.value("/format_options/pure"_json_pointer, false))
    document.erase("target_size");
  complete(document);
  if (!document.contains("overrides")) return;
  if (!document.contains("quantize")) {
    std::ranges::for_each(document["overrides"], complete);
    return;
  }
  // In an override, the name of the job's mix would stand for its base type.
  const std::string mix = document["quantize"]["scheme"];
  for (const Json& entry : document["overrides"]) {
    if (block_codec_named(mix) == nullptr || !entry.contains("quantize") ||
        entry["quantize"].contains("scheme"))
      continue;
    throw InputError("the override for " + entry.value("match", ""),
                     "has no quantize.scheme, and " + mix + " is both a mix and a type",
                     "name the type that its layers should take");
  }
}

// The default `ignore` must not undo what the user asks for.
void let_head_be_quantized(Json& document) {
  const auto names_head = [](const std::string& entry) {
    return entry.find("lm_head") != entry.npos;
  };
  bool is_asked = document.contains("target_size");
  for (const Json& entry : document.value("include", Json::array())) is_asked |= names_head(entry);
  for (const Json& entry : document.value("overrides", Json::array()))
    is_asked |= entry.contains("quantize") && names_head(entry.value("match", ""));
  if (is_asked) document.emplace("ignore", Json::array());
}

}  // namespace

void complete_stored_job(Json& stored) {
  keep_earlier_behaviour(stored);
  fill_defaults(stored);
  complete_overrides(stored, Json::object());
}

Json settings_of(const std::string& resolved_job) {
  Json keys = Json::parse(resolved_job);
  for (const char* key : {"model", "output", "copy", "eval", "base_model"}) keys.erase(key);
  for (const char* key : {"data", "statistics"}) keys["calibration"].erase(key);
  return keys;
}

bool is_record_of_output(const Path& job) {
  const Path folder = fs::absolute(job).lexically_normal().parent_path();
  return job.filename() == kJobName && folder.filename() == kRunFolder &&
         exists_quietly(checksums_of(folder.parent_path()));
}

bool names_recipe(const std::string& job) {
  std::error_code error;
  return recipes().contains(lower_case(job)) && !fs::is_regular_file(job, error);
}

void apply_setting(Json& document, const std::string& setting, const std::string& where) {
  const auto equals = setting.find('=');
  if (equals == std::string::npos) {
    throw InputError(where, "has no value", "write KEY=VALUE, as in --set quantize.scheme=W8A8");
  }
  if (std::ranges::count(setting.substr(0, equals), '.') >= limits::kJsonDepth) {
    refuse_excess("--set", "the key", limits::kJsonDepth, "levels of nesting", kSeeReference);
  }
  const std::string text = setting.substr(equals + 1);
  const Json value = Json::accept(text) ? parse_json(text, where, kSeeReference) : Json(text);
  Json changed = document;
  Json* target = &changed;
  bool adds_section = false;
  for (std::size_t begin = 0; begin <= equals;) {
    const std::size_t end = std::min(setting.find('.', begin), equals);
    if (!target->is_object()) {
      *target = Json::object();
      adds_section = true;
    }
    target = &(*target)[setting.substr(begin, end - begin)];
    begin = end + 1;
  }
  *target = value;
  check_against_schema(changed, where);
  // Even an empty section switches its stage on, so removing a key must not add one.
  if (!value.is_null() || !adds_section) document = std::move(changed);
}

Json assemble_document(const JobRequest& request, std::vector<std::string>& remarks) {
  Json document = read_with_settings(request, remarks);
  expand_homes(document);
  if (!request.calibration.empty()) document["calibration"]["data"] = request.calibration;
  if (!request.eval.empty()) document["eval"]["data"] = request.eval;
  if (!request.engine.empty()) apply_setting(document, "engine=" + request.engine, "--engine");
  if (!request.model.empty()) document["model"] = request.model;
  if (!request.output.empty()) document["output"] = request.output;
  if (request.is_continued) keep_earlier_behaviour(document);
  choose_format(document);
  add_gguf_defaults(document);
  if (!request.is_continued) let_head_be_quantized(document);
  complete_overrides(document, document);
  fill_defaults(document);
  return document;
}

std::string write_resolved_job(const Job& job, const Method& method, std::optional<Index> length) {
  Json document = *job.document;
  document.erase("$schema");
  document["model"] = public_model_name(job.model);
  if (!job.output.empty()) document["output"] = base_name(job.output);
  for (Json* path : data_paths(document)) *path = base_name(path->get<std::string>());
  if (length) document["calibration"]["length"] = *length;
  for (const char* key : {"/calibration/statistics", "/eval/data"}) {
    if (const Json::json_pointer place(key); document.contains(place))
      document[place] = base_name(document[place].get<std::string>());
  }

  if (job.format->prefers_later_names)
    document["format_options"]["names"] = job.format_options.later_names ? "later" : "early";
  if (method.smoothing && method.smoothing->rule == Smoothing::Rule::kSmoothQuant) {
    document["smooth"]["strength"] = method.smoothing->strength;
  }

  const std::vector prunings = method.prunings();
  const std::vector quantizations = method.quantizations();
  auto pruning = prunings.begin();
  auto quantization = quantizations.begin();
  const auto write_sections = [&](Json& holder) {
    if (holder.contains("prune")) {
      holder["prune"]["scope"] = kScopeNames.at(static_cast<std::size_t>((*pruning)->scope));
      holder["prune"]["sparsity"] = (*pruning++)->sparsity;
    }
    if (!holder.contains("quantize")) return;
    const WeightFormat& format = (*quantization++)->scheme.weights;
    if (format.has_free_groups()) holder["quantize"]["group_size"] = format.group_size;
  };
  write_sections(document);
  if (document.contains("overrides")) std::ranges::for_each(document["overrides"], write_sections);
  return pretty(document);
}

std::string recipe_names() { return join(list_recipes(), ", "); }

}  // namespace shardpress
