#include "formats/open_checkpoint.h"

#include "formats/compressed_tensors/fused_fp8.h"
#include "formats/output_format.h"

namespace shardpress {
namespace {

Checkpoint adopt(const ModelTensors& model, std::set<Path> files) {
  Checkpoint checkpoint = Checkpoint::in_memory(model.config, model.folder, std::move(files));
  for (const auto& [name, tensor] : model.tensors) checkpoint.add_lazy(name, tensor);
  for (const std::string& note : model.notes) checkpoint.add_note(note);
  return checkpoint;
}

}  // namespace

Checkpoint open_checkpoint(const ModelLocation& location, Checkpoint::Config config) {
  if (!location.file && !Checkpoint::find_weights(location.folder)) {
    for (const OutputFormat& format : output_formats()) {
      const FolderReader& reader = format.folder;
      if (reader.recognizes == nullptr || !reader.recognizes(location.folder)) continue;
      std::set<Path> files;
      const ModelTensors model = reader.read(location.folder, files);
      return adopt(model, files);
    }
  }
  Checkpoint stored(location, config);
  for (const OutputFormat& format : output_formats()) {
    const TensorsReader& reader = format.tensors;
    if (reader.recognizes == nullptr || !reader.recognizes(stored)) continue;
    const std::set<Path> files = stored.files();
    return adopt(reader.read(tensors_of(std::move(stored))), files);
  }
  if (!has_fused_fp8(stored)) return stored;
  const std::set<Path> files = stored.files();
  return adopt(split_fused_fp8(tensors_of(std::move(stored))), files);
}

}  // namespace shardpress
