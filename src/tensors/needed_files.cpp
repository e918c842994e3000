// Which files beside a model's weights a loader or a licence needs.

#include <fnmatch.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/regex.h"
#include "base/strings.h"
#include "tensors/side_files.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

// All patterns are in lower case, and names are compared so.
constexpr std::array kTokenizerFiles{"tokenizer.json",
                                     "tokenizer.*.json",
                                     "tokenizer.model.v*",
                                     "tokenizer_config.json",
                                     "*.model",
                                     "*.spm",
                                     "*.tiktoken",
                                     "*.tokenizer",
                                     "tekken.json",
                                     "vocab*.json",
                                     "vocab*.txt",
                                     "*[-_]vocab.json",
                                     "*[-_]vocab.txt",
                                     "vocab.bpe",
                                     "merges.txt",
                                     "bpe.codes",
                                     "dict.txt",
                                     "added_tokens.json",
                                     "normalizer.json",
                                     "special_tokens_map.json",
                                     "emoji.json",
                                     "byte_maps.json",
                                     "word_shape.json",
                                     "word_pronunciation.json",
                                     "chat_template.json",
                                     "*.jinja"};
constexpr std::array kSettingsFiles{"*generation_config.json",
                                    "*processor_config.json",
                                    "*_tokenizer_config.json",
                                    "configuration.json",
                                    "modules.json",
                                    "sentence_*_config.json",
                                    "config_sentence_transformers.json",
                                    "router_config.json",
                                    "adapter_config.json",
                                    "kv_cache_scale.json",
                                    ".gitattributes"};
// Small parts of a model that its loader reads by these names.
constexpr std::array kExtraWeights{"spk_dict.pt", "colbert_linear.pt", "sparse_linear.pt",
                                   "speaker_embeddings_path.json"};
constexpr std::array kCodeFiles{"modeling_*.py", "configuration_*.py", "tokenization_*.py",
                                "*processing_*.py", "feature_extraction_*.py"};
constexpr std::array kLegalFiles{"*licen[cs]e*", "copying*", "copyright*", "*notice*",
                                 "patents*",     "authors*", "citation*",  "*use?policy*",
                                 "*terms?of?*",  "readme*",  "model?card*"};
constexpr std::array kDocumentEndings{"",      ".md",    ".txt",   ".rst",   ".pdf", ".html",
                                      ".docx", ".cff",   ".bib",   ".mit",   ".bsd", ".apache*",
                                      ".code", ".[0-9]", ".model", ".lesser"};
constexpr std::array kPictures{"*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp"};
constexpr std::array kTokenizerFolders{"tokenizer", "*_tokenizer", "additional_chat_templates"};
constexpr std::array kLicenceFolders{"licen[cs]e", "licen[cs]es"};
// What a part of the model with a folder of its own has there, beside the files above.
constexpr std::array kModuleFiles{"config.json", "*_config.json", "model.safetensors",
                                  "pytorch_model.bin", "adapter_model.*"};
// Files that loading never needs, even where code names them.
constexpr std::array kNeverCalledFor{
    ".*",        "*secret*", "*credential*", "*password*", "*token.*",    "*.pem",
    "*.key",     "*.env",    "*.log",        "*.out",      "*.jsonl",     "*.csv",
    "*.parquet", "*.distcp", "train*",       "optimizer*", "scheduler.*", "rng_state*"};
constexpr std::array kKeysOfTrainingData{"*data*", "*train*", "*valid*",
                                         "*eval*", "*test*",  "*log*"};

constexpr Index kLargestText = Index{16} << 20;

template <class Patterns>
bool is_among(const Patterns& patterns, const std::string& name) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(patterns,
                             [&](const char* pattern) { return matches_pattern(pattern, lower); });
}

// A licence key and an editor's backup do not count.
bool is_legal_text(const Path& name) {
  const std::string ending = lower_case(name.extension().native());
  const auto is_ending = [&](const char* each) { return matches_pattern(each, ending); };
  return is_among(kLegalFiles, name) && std::ranges::any_of(kDocumentEndings, is_ending) &&
         !is_among(std::array{"*key*", "*~", "#*"}, name);
}

bool is_known(const Path& name) {
  return is_among(kTokenizerFiles, name) || is_among(kSettingsFiles, name) ||
         is_among(kExtraWeights, name) || is_among(kCodeFiles, name) || is_legal_text(name);
}

// The texts that an expression matches. It has `\K` before the part that counts.
std::vector<std::string> all_matches(const char* expression, const std::string& text) {
  const Regex regex(expression, "a side file");
  std::vector<std::string> found;
  for (auto match = regex.find(text); match; match = regex.find(text, match->end))
    found.push_back(text.substr(match->begin, match->size()));
  return found;
}

Path as_path(std::string dotted_module) {
  std::ranges::replace(dotted_module, '.', '/');
  return dotted_module;
}

// All paths in here are relative to the model's folder.
class Search {
 public:
  explicit Search(Path root) : root_(std::move(root)) {}

  std::set<std::string> run(const Json& config) {
    add_folder({}, false);
    follow_settings(config, {}, "");
    while (!unread_.empty()) {
      const Path file = unread_.back();
      unread_.pop_back();
      follow(file);
    }
    return found_;
  }

 private:
  [[nodiscard]] bool is_folder(const Path& path) const {
    std::error_code error;
    return stays_in_folder(path) && fs::is_directory(root_ / path, error);
  }

  // A dangling link counts, so that the error names it.
  void add(const Path& path) {
    std::error_code error;
    const Path file = path.lexically_normal();
    if (!stays_in_folder(file) || is_folder(file)) return;
    if (!fs::exists(fs::symlink_status(root_ / file, error))) return;
    if (found_.insert(file).second) unread_.push_back(file);
  }

  void add_named(const Path& path) {
    const auto is_private = [](const Path& part) { return is_among(kNeverCalledFor, part); };
    const Path file = path.lexically_normal();
    if (file.has_extension() && std::none_of(file.begin(), file.end(), is_private)) add(file);
  }

  void add_folder(const Path& folder, bool is_module) {
    if (!folders_.emplace(fs::canonical(root_ / folder), is_module).second) return;
    for (const auto& entry : fs::directory_iterator(root_ / folder)) {
      const Path name = entry.path().filename();
      const Path path = folder / name;
      if (!is_folder(path)) {
        if (is_known(name) || (is_module && is_among(kModuleFiles, name))) add(path);
      } else if (is_among(kTokenizerFolders, name)) {
        add_folder(path, true);
      } else if (is_among(kLicenceFolders, name)) {
        for (const auto& text : fs::directory_iterator(root_ / path)) {
          if (!is_among(kNeverCalledFor, text.path().filename()))
            add(path / text.path().filename());
        }
      } else if (name == "custom_generate") {
        add(path / "generate.py");
      }
    }
  }

  void add_module(const Path& module) {
    if (module.empty()) return;
    add(Path(module) += ".py");
    for (Path package = module; stays_in_folder(package); package = package.parent_path())
      add(package / "__init__.py");
  }

  // `reference` is "module.Class". With "repository--" before it, the code is elsewhere.
  void add_class(const Path& folder, const std::string& reference) {
    const std::size_t dot = reference.rfind('.');
    if (dot != std::string::npos) add_module(folder / as_path(reference.substr(0, dot)));
  }

  void follow_classes(const Json& references, const Path& folder) {
    if (references.is_string()) add_class(folder, references);
    if (!references.is_structured()) return;
    for (const Json& each : references) follow_classes(each, folder);
  }

  void follow_settings(const Json& value, const Path& folder, const std::string& key) {
    if (key == "auto_map" || key == "custom_pipelines") return follow_classes(value, folder);
    if (is_among(kKeysOfTrainingData, key)) return;
    if (value.is_string()) add_named(folder / value.get<std::string>());
    if (!value.is_structured()) return;
    for (const auto& member : value.items()) follow_settings(member.value(), folder, member.key());
  }

  // Each module of sentence-transformers has a class, and most a folder.
  void follow_module(const Json& type, const Json& place, const Path& folder) {
    follow_classes(type, {});
    if (!place.is_string() || place.get<std::string>().empty()) return;
    const Path own = (folder / place.get<std::string>()).lexically_normal();
    if (is_folder(own) && own != ".") add_folder(own, true);
  }

  void follow_json(const Path& file, const Json& json) {
    const Path folder = file.parent_path();
    if (file.filename() == "modules.json" && json.is_array()) {
      for (const Json& module : json) {
        if (module.is_object())
          follow_module(module.value("type", Json()), module.value("path", Json()), folder);
      }
    }
    if (!json.is_object()) return;
    if (json.contains("structure") && json.contains("types")) {  // A router over such modules.
      for (const auto& module : json["types"].items())
        follow_module(module.value(), module.key(), folder);
    }
    if (file.filename() == "adapter_config.json") {
      for (const char* name : {"adapter_model.safetensors", "adapter_model.bin"})
        add(folder / name);
    }
    follow_settings(json, folder, "");
  }

  // Follows an import such as "..package.module", from a file in `folder`.
  void follow_import(const Path& folder, const std::string& module) {
    const std::size_t dots = std::min(module.find_first_not_of('.'), module.size());
    Path base = folder;
    for (std::size_t i = 1; i < dots; ++i) base = base.parent_path();
    if (dots < module.size()) add_module(base / as_path(module.substr(dots)));
  }

  void follow_code(const Path& folder, const std::string& code) {
    constexpr const char* kName = R"([\w.]+)";
    for (const char* name : {"__init__.py", "requirements.txt"}) add(folder / name);
    for (const std::string& line : all_matches(R"((?m)^[ \t]*import[ \t]+\K[^\n#;]+)", code)) {
      for (const std::string& module : all_matches(kName, line)) follow_import(folder, module);
    }
    for (const std::string& statement : all_matches(
             R"((?m)^[ \t]*from[ \t]+\K[\w.]+[ \t]+import[ \t]*(\([^)]*\)|(\\\r?\n|[^\n#;])*))",
             code)) {
      const std::vector<std::string> words = all_matches(kName, statement);
      const std::string& package = words.front();
      follow_import(folder, package);
      // Each imported name may be a module too.
      for (std::size_t i = 2; i < words.size(); ++i)
        follow_import(folder, package + (package.ends_with('.') ? "" : ".") + words[i]);
    }
    for (const std::string& name : all_matches(R"(["']\K[\w./-]{1,200}(?=["']))", code)) {
      if (!name.ends_with(".py")) add_named(folder / name);
    }
  }

  void follow_readme(const Path& folder, const std::string& text) {
    for (const std::string& link : all_matches(R"((\]\(|src=["'])\K[^\s"')#?]+)", text)) {
      const Path name = Path(link).filename();
      if (is_among(kPictures, name) || is_legal_text(name)) add_named(folder / link);
    }
  }

  void follow(const Path& file) {
    const std::string name = lower_case(file.filename().native());
    const bool is_json = name.ends_with("config.json") || name == "modules.json" ||
                         name == "speaker_embeddings_path.json";
    const bool is_code = name.ends_with(".py");
    if (!is_json && !is_code && !name.starts_with("readme")) return;
    if (InputFile(root_ / file).size() > kLargestText) return;
    std::string text = read_file(root_ / file);
    if (is_json) {
      try {
        return follow_json(file, parse_json(text, file, "", limits::kSettings));
      } catch (const InputError&) {
        return;  // A loader, too, gets no name out of it.
      }
    }
    // Expressions need valid UTF-8.
    std::ranges::replace_if(text, [](char byte) { return (byte & 0x80) != 0; }, ' ');
    is_code ? follow_code(file.parent_path(), text) : follow_readme(file.parent_path(), text);
  }

  Path root_;
  std::set<std::string> found_;
  std::vector<Path> unread_;
  std::set<std::pair<Path, bool>> folders_;
};

}  // namespace

std::set<std::string> find_needed_files(const Checkpoint& source) {
  return Search(source.folder()).run(source.config_json());
}

bool matches_pattern(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), FNM_PERIOD) == 0;
}

bool stays_in_folder(const Path& relative) {
  return !relative.empty() && relative.is_relative() &&
         relative.native().find('\0') == std::string::npos &&
         std::none_of(relative.begin(), relative.end(),
                      [](const Path& part) { return part == ".."; });
}

}  // namespace shardpress
