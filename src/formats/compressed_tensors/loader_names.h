#pragma once

#include <string>
#include <vector>

#include "engine/loader_class.h"

namespace shardpress {

/// Whether a config needs to consider the module. The first expert stands for its whole mixture.
[[nodiscard]] bool is_representative(const std::string& module);

/// Writes modules as entries of `targets` or `ignore` that match them under the names that loaders
/// give them, which are not always those on disk.
class LoaderNames {
 public:
  using Modules = std::vector<std::string>;

  LoaderNames() = default;
  /// `modules` are the representatives of all the checkpoint's matrices.
  LoaderNames(const std::vector<LoaderClass>& classes, const Modules& modules);

  struct View {
    LoaderClass loader;
    bool is_backbone;

    [[nodiscard]] LoaderClass::Renamed rename(const std::string& module) const {
      return loader.rename(module, is_backbone);
    }
    /// "model.layers.7.mlp.experts", for a module of one of those experts.
    [[nodiscard]] std::string mixture_of(const std::string& module) const;
  };
  [[nodiscard]] const std::vector<View>& views() const { return views_; }

  [[nodiscard]] Modules targets(const Modules& modules) const;
  [[nodiscard]] Modules ignore(const Modules& modules) const;
  /// Expressions for dense layers that no tensor names, such as a tied head, and for whole towers.
  /// None matches any of `quantized`.
  [[nodiscard]] Modules guards(const Modules& dense, const Modules& quantized) const;
  /// For lists that hold no expressions: the names on disk, and the engine's own.
  [[nodiscard]] Modules plain(const Modules& modules, Engine engine) const;

 private:
  [[nodiscard]] Modules entries(const Modules& modules, const char* after_mixture) const;

  std::vector<View> views_;
};

}  // namespace shardpress
