#include "engine/loader_table.h"

#include <nlohmann/json.hpp>

namespace shardpress {
namespace {

using Rows = std::vector<const Json*>;

// The multimodal wrapper whose module names most others have copied.
constexpr const char* kUsualWrapper = "llava";

const std::vector<Json>& table() {
  static const std::vector<Json> kRows = [] {
    std::vector<Json> rows;
    for (const std::string_view line : table_rows()) rows.push_back(Json::parse(line));
    return rows;
  }();
  return kRows;
}

Rows rows_with(const char* key, const std::string& value) {
  Rows rows;
  for (const Json& row : table()) {
    if (row.contains(key) && row[key] == value) rows.push_back(&row);
  }
  return rows;
}

// Keeps the rows that have this value, unless none has.
bool narrow(Rows& rows, const char* key, const Json& value) {
  Rows kept = rows;
  std::erase_if(kept, [&](const Json* row) { return row->at(key) != value; });
  if (kept.empty()) return false;
  rows = std::move(kept);
  return true;
}

// A result in the table is a string such as "loads", or an object with details.
EngineVerdict read_result(const Json& result) {
  if (result.is_string()) return {loading_named(result.get<std::string>())};
  return {.loading = loading_named(result.value("outcome", "")),
          .reason = result.value("detail", ""),
          .loads_somewhere = result.value("loads_somewhere", false),
          .lacks_model = result.value("lacks_model", false)};
}

SweptModel read_runs(const Json& row) {
  SweptModel swept;
  for (const Engine engine : kEngines) {
    const Json runs = row.value(key_of(engine), Json::object()).value("runs", Json::object());
    for (const auto& [job, result] : runs.items()) swept[engine][job] = read_result(result);
  }
  return swept;
}

std::vector<LoaderClass> read_classes(const Json& row) {
  std::vector<LoaderClass> classes;
  for (const Engine engine : kEngines) {
    const Json section = row.value(key_of(engine), Json::object());
    for (const Json& each : section.value("classes", Json::array()))
      classes.emplace_back(engine, each);
  }
  return classes;
}

void add_fused_sets(const Json& row, ModelFacts& facts) {
  for (const Json& set : row.value("vllm", Json::object()).value("fused", Json::array()))
    facts.fused.push_back(set);
}

void add_language_model(const Json& row, ModelFacts& facts) {
  add_fused_sets(row, facts);
  const std::vector<LoaderClass> inner = read_classes(row);
  if (inner.empty()) return;
  for (LoaderClass& outer : facts.classes) {
    if (outer.engine() == inner.front().engine()) outer.wrap(inner.front());
  }
}

// For a type that the table lacks, uses the rows of its language model or of a wrapper around it.
ModelFacts look_up_relatives(const std::string& type, const std::string& text, bool has_experts) {
  ModelFacts facts{.type = type, .difference = "the model type '" + type + "'"};
  if (type.empty()) return facts;
  Rows relatives = text.empty() ? rows_with("text", type) : rows_with("type", text);
  narrow(relatives, "experts", has_experts);
  for (const Json* row : relatives) facts.swept.push_back(read_runs(*row));

  const Rows wrappers = text.empty() ? Rows() : rows_with("type", kUsualWrapper);
  if (wrappers.empty()) return facts;
  facts.classes = read_classes(*wrappers.front());
  std::erase_if(facts.classes,
                [](const LoaderClass& each) { return each.engine() != Engine::kTransformers; });
  if (!relatives.empty()) add_language_model(*relatives.front(), facts);
  return facts;
}

// transformers runs some types only inside a wrapper, whose failures then count for them too.
void add_failures_of_wrappers(const Json& row, ModelFacts& facts) {
  if (!row.at("transformers").value("classes", Json::array()).empty()) return;
  for (const Json* wrapper : rows_with("text", facts.type)) {
    SweptModel swept = read_runs(row);
    swept[Engine::kTransformers] = read_runs(*wrapper)[Engine::kTransformers];
    facts.swept.push_back(std::move(swept));
  }
}

// If vLLM fuses `module` with others, the name of the first module of that fused set.
std::optional<std::string> first_of_set(const ModelFacts& facts, const std::string& module) {
  for (const std::vector<std::string>& set : facts.fused) {
    for (const std::string& tail : set) {
      if (module.ends_with("." + tail))
        return module.substr(0, module.size() - tail.size()) + set.front();
    }
  }
  return std::nullopt;
}

void join_fused_sets(const ModelFacts& facts, Inventory& model) {
  std::vector<FusedSet> sets;
  std::map<std::string, std::size_t> places;
  for (FusedSet& set : model.sets) {
    std::optional<std::string> first;
    for (const LinearSpec& linear : set.layers) {
      if (!first) first = first_of_set(facts, linear.module);
    }
    const std::size_t place =
        first ? places.try_emplace(*first, sets.size()).first->second : sets.size();
    if (place == sets.size()) {
      sets.push_back(std::move(set));
      continue;
    }
    const auto is_optional = [](const FusedSet& each) {
      return each.by_family || !each.on_request;
    };
    sets[place].by_family =
        (sets[place].by_family || set.by_family) && is_optional(sets[place]) && is_optional(set);
    sets[place].on_request |= set.on_request;
    std::ranges::move(set.layers, std::back_inserter(sets[place].layers));
  }
  model.sets = std::move(sets);
}

}  // namespace

ModelFacts look_up_model(const Fields& config, const Inventory& model) {
  const auto is_mixture = [](const FusedSet& set) {
    return !set.on_request && !experts_of(set.layers.front().module).empty();
  };
  const auto is_stored_fused = [](const FusedSet& set) { return !set.stored_in.empty(); };
  const bool has_experts = std::ranges::any_of(model.sets, is_mixture);
  const Fields text_part = config.object("text_config");
  const std::string text = text_part.is_text("model_type") ? text_part.text("model_type") : "";
  Rows rows = rows_with("type", model.family);
  if (rows.empty()) return look_up_relatives(model.family, text, has_experts);

  ModelFacts facts{.type = model.family};
  const bool has_usual_text = text.empty() || narrow(rows, "text", text);
  Rows inner = has_usual_text ? Rows() : rows_with("type", text);
  const bool has_usual_experts = narrow(rows, "experts", has_experts);
  narrow(inner, "experts", has_experts);
  narrow(rows, "fused", std::ranges::any_of(model.sets, is_stored_fused));

  const std::vector<std::string> classes = config.is_text("architectures")
                                               ? std::vector{config.text("architectures")}
                                               : config.texts("architectures");
  if (!has_usual_text) {
    facts.difference = "'" + facts.type + "' around a '" + text + "' model";
  } else if (!has_usual_experts) {
    facts.difference = "'" + facts.type + (has_experts ? "' with experts" : "' without experts");
  } else if (!classes.empty() && !narrow(rows, "class", classes.front())) {
    facts.difference = "the class " + classes.front();
  }

  facts.classes = read_classes(*rows.front());
  add_fused_sets(*rows.front(), facts);
  if (!inner.empty()) add_language_model(*inner.front(), facts);
  for (const Rows* each : {&rows, &inner}) {
    for (const Json* row : *each) facts.swept.push_back(read_runs(*row));
  }
  add_failures_of_wrappers(*rows.front(), facts);
  return facts;
}

std::optional<EngineVerdict> look_up_probe(const std::string& name, Engine engine, bool is_split) {
  const Rows rows = rows_with("probe", name);
  if (rows.empty()) return std::nullopt;
  const Json& row = *rows.front();
  const std::string key = key_of(engine);
  EngineVerdict whole = row.contains(key) ? read_result(row[key]) : EngineVerdict();
  // Nothing stops a user from serving on one device after all.
  if (!is_split || whole.loading == Loading::kMisreads || !row.contains(key + " split"))
    return whole;
  return read_result(row[key + " split"]);
}

EngineVerdict look_up_format(std::string_view format, const std::string& subject, Engine engine) {
  Rows rows = rows_with("format", std::string(format) + ": " + subject);
  if (rows.empty() || !rows.front()->contains(key_of(engine))) return {};
  return read_result(rows.front()->at(key_of(engine)));
}

bool needs_dense(const LoaderClass& loader, const std::string& module, bool is_backbone) {
  if (!experts_of(module).empty()) return false;
  return std::ranges::any_of(loader.rename(module, is_backbone).modules,
                             [&](const std::string& name) { return loader.needs_dense(name); });
}

void correct_inventory(const ModelFacts& facts, Inventory& model) {
  join_fused_sets(facts, model);
  std::vector<std::string> modules;
  for (const LinearSpec* linear : model.linears()) modules.push_back(linear->module);
  for (const LoaderClass& loader : facts.classes) {
    const bool is_backbone = loader.lacks_base(modules);
    for (FusedSet& set : model.sets) {
      set.on_request |= std::ranges::any_of(set.layers, [&](const LinearSpec& linear) {
        return needs_dense(loader, linear.module, is_backbone);
      });
    }
  }
}

}  // namespace shardpress
