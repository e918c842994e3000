// The special tokens' roles and the chat templates, as the keys of a GGUF file.

#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "data/tokenizer/gguf_vocabulary.h"
#include "data/tokenizer/tokenizer_config.h"

namespace shardpress {

namespace {

Json settings_if_there(const Path& file) {
  return std::filesystem::exists(file) ? read_json_object(file, kCopyModelAgain, limits::kSettings)
                                       : Json::object();
}

std::vector<Index> ids_under(const Fields& settings, const std::string& key) {
  if (settings.is_list(key)) return settings.sizes(key);
  return settings.has(key) ? std::vector{settings.integer(key)} : std::vector<Index>();
}

// By name. As in transformers, a file of its own beats the settings.
std::map<std::string, std::string> chat_templates(const Path& folder) {
  std::map<std::string, std::string> found;
  for (const char* name : {"chat_template.json", "tokenizer_config.json"}) {
    const Json settings = settings_if_there(folder / name);
    const Fields fields(settings, folder / name);
    if (fields.is_text("chat_template")) found["default"] = fields.text("chat_template");
    if (!fields.is_list("chat_template")) continue;
    for (const Json& entry : settings.at("chat_template")) {
      const Fields named(entry, folder / name, "chat_template.");
      found[named.text("name")] = named.text("template");
    }
  }
  const auto read = [](const Path& file) {
    return read_json_text(file, kCopyModelAgain, limits::kSettings);
  };
  if (const Path file = folder / "chat_template.jinja"; std::filesystem::exists(file))
    found["default"] = read(file);
  std::error_code absent;
  for (const auto& entry :
       std::filesystem::directory_iterator(folder / "additional_chat_templates", absent)) {
    if (entry.path().extension() == ".jinja") found[entry.path().stem()] = read(entry.path());
  }
  return found;
}

}  // namespace

Json make_gguf_roles(const Path& model, const Fields& config,
                     const std::vector<std::string>& tokens) {
  const TokenizerConfig named(model);
  const Json generation = settings_if_there(model / "generation_config.json");
  // The ids of a role, each once, with the tokenizer's own first.
  const auto ids_of = [&](const std::string& role) {
    std::vector<Index> ids;
    const auto add = [&](Index id) {
      if (id >= 0 && id < std::ssize(tokens) && std::ranges::count(ids, id) == 0) ids.push_back(id);
    };
    add(std::ranges::find(tokens, named.token(role.c_str(), "")) - tokens.begin());
    for (const Fields& settings : {config, Fields(generation, model / "generation_config.json")})
      std::ranges::for_each(ids_under(settings, role + "_id"), add);
    return ids;
  };

  Json keys = Json::object();
  // llama.cpp stops at any of three tokens.
  const std::map<std::string, std::vector<std::string>> roles{{"bos_token", {"bos"}},
                                                              {"eos_token", {"eos", "eot", "eom"}},
                                                              {"unk_token", {"unknown"}},
                                                              {"pad_token", {"padding"}}};
  for (const auto& [role, names] : roles) {
    const std::vector<Index> ids = ids_of(role);
    for (std::size_t i = 0; i < std::min(ids.size(), names.size()); ++i)
      keys["tokenizer.ggml." + names[i] + "_token_id"] = ids[i];
  }
  for (const auto& [name, text] : chat_templates(model)) {
    keys[name == "default" ? "tokenizer.chat_template" : "tokenizer.chat_template." + name] = text;
    if (name != "default") keys["tokenizer.chat_templates"].push_back(name);
  }
  return keys;
}

}  // namespace shardpress
