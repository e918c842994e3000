#include "checkpoint/open_checkpoint.h"

#include "checkpoint/paddle.h"
#include "checkpoint/trtllm.h"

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
  std::set<Path> files;
  if (!location.file && !Checkpoint::find_weights(location.folder)) {
    if (is_trtllm(location.folder)) {
      const ModelTensors model = read_trtllm(location.folder, files);
      return adopt(model, files);
    }
    if (has_paddle_ranks(location.folder)) {
      const ModelTensors model = read_paddle_ranks(location.folder, files);
      return adopt(model, files);
    }
  }
  Checkpoint stored(location, config);
  if (!is_paddle_layout(stored)) return stored;
  files = stored.files();
  return adopt(read_paddle(tensors_of(std::move(stored))), files);
}

}  // namespace shardpress
