#include "models/root_names.h"

#include "models/tensor_names.h"

namespace shardpress {
namespace {

// The shortest prefix of an embedding of the right shape, outside towers and draft heads.
std::optional<std::string> search_root(const TensorNames& tensors, std::string_view embedding,
                                       const Architecture& model) {
  std::optional<std::string> root;
  if (tensors.shapes == nullptr) return root;
  for (const auto& [name, shape] : *tensors.shapes) {
    if (!ends_with_parts(name, embedding) || shape != std::vector{model.vocabulary, model.hidden} ||
        !tower_of(name).empty() || is_in_draft_head(name) || block_of(name))
      continue;
    // A language model that was saved without its wrapper may keep the wrapper's names.
    if (tensors.wrapper == nullptr && name.find("language_model.") == name.npos) continue;
    const std::size_t length = name.size() - embedding.size();
    if (!root || length < root->size()) root = name.substr(0, length);
  }
  return root;
}

std::string root_of(const TensorNames& tensors, const RootNames& names, bool has_head,
                    const Architecture& model) {
  // A bare model has no root, and those for answering questions have another.
  for (const std::string root : {"", "transformer."}) {
    if (!has_head && tensors.contains(root + names.embedding)) return root;
  }
  if (tensors.wrapper == nullptr) {
    for (const std::string root : {names.root, "model."}) {
      if (tensors.contains(root + names.embedding)) return root;
    }
  }
  return search_root(tensors, names.embedding, model).value_or(names.root);
}

// The head that is nearest to the root, or else the place where a wrapper would have one.
std::string head_of(const TensorNames& tensors, std::string root, const char* name) {
  if (tensors.wrapper == nullptr) return name;
  const bool holds_whole_model = root.ends_with("language_model.model.");
  const std::string usual = holds_whole_model ? root.substr(0, root.rfind("model.")) + name : name;
  while (!root.empty() && !tensors.contains(root + name)) {
    root.pop_back();
    root.resize(root.rfind('.') + 1);
  }
  return tensors.contains(root + name) ? root + name : usual;
}

}  // namespace

std::string locate_decoder(const Fields& config, const TensorNames& tensors, const RootNames& names,
                           bool tied, Architecture& model) {
  constexpr const char* kTied = "tie_word_embeddings";
  const Fields& outer = tensors.wrapper != nullptr ? *tensors.wrapper : config;
  const bool has_head = predicts_tokens(outer);
  std::string root = root_of(tensors, names, has_head, model);
  describe_embeddings(root + names.embedding,
                      config.flag(kTied, tied) || outer.flag(kTied, false) || !has_head, tensors,
                      model, head_of(tensors, root, names.head));
  return root;
}

void describe_embeddings(const std::string& embedding, bool tied, const TensorNames& tensors,
                         Architecture& model, const std::string& head) {
  if (tied) model.tied = {embedding, head};
  model.head = tied && !tensors.contains(head) ? embedding : head;
  model.embedding = tied && !tensors.contains(embedding) ? model.head : embedding;
}

}  // namespace shardpress
