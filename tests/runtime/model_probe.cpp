// Shows the interop tests what the program never writes: logits, and weights as we decode them.
//
//   model_probe logits MODEL IDS.jsonl OUT     raw float32 [tokens, vocabulary]
//   model_probe weights MODEL OUT.safetensors  float32 [outputs, inputs] for each linear layer
//
// SHARDPRESS_TEST_DEVICE chooses the device, which multiplies in float32.

#include <cstdlib>
#include <limits>

#include "cli/command.h"
#include "runtime/checks.h"
#include "runtime/dense_pass.h"
#include "runtime/head.h"

namespace shardpress {
namespace {

// [vocabulary, tokens] on every rank.
std::vector<float> gather_logits(Worker worker, Head& head) {
  std::vector<float> own;
  for_each_piece(head.vocabulary().of(worker.cluster.rank()), head.most_rows(), [&](Range ids) {
    const Matrix logits = head.logits(ids);
    for (Index row = 0; row < logits.rows; ++row) {
      own.resize(own.size() + logits.columns);
      worker.device.download(logits.at(row),
                             std::as_writable_bytes(std::span(own).last(logits.columns)));
    }
  });
  return worker.cluster.concatenate(own);
}

void write_logits(const Context& context, const StoredModel& model, const Path& data,
                  const Path& output) {
  const Index vocabulary = model.architecture().vocabulary;
  const Samples samples = read_samples({.data = data,
                                        .model = model.checkpoint().folder(),
                                        .length = std::numeric_limits<TokenId>::max(),
                                        .vocabulary = vocabulary});
  context.worker.cluster.together([&] { check_runnable(model, samples.rows, context.log); });
  const CalibrationBatches shared = hold_out(
      samples.rows, 0, context.worker.device.tile_sizes(model.architecture().hidden).batch_tokens);
  const std::vector<Batch>& batches = shared.all;
  MemoryPools pools{.wave = {.experts = 2}};
  ActivationStore residual = run_model(context.worker, model, shared, pools);
  Head head(context.worker, model, widest(batches));

  std::vector<float> by_token;
  for (Index batch = 0; batch < std::ssize(batches); ++batch) {
    head.select(residual.read(batch));
    const std::vector<float> logits = gather_logits(context.worker, head);
    const Index tokens = batches[batch].size();
    for (Index token = 0; token < tokens; ++token) {
      for (Index id = 0; id < vocabulary; ++id) by_token.push_back(logits[id * tokens + token]);
    }
  }
  if (!context.worker.cluster.is_root()) return;
  OutputFile file(output);
  file.append(std::as_bytes(std::span(by_token)));
  file.commit();
}

void write_weights(const StoredModel& model, const Path& output) {
  std::vector<TensorSpec> tensors;
  for (const LinearSpec* linear : model.architecture().linears()) {
    tensors.push_back({linear->weight(), kF32, {linear->rows, linear->columns}});
  }
  OutputFile file(output);
  const std::string header = make_safetensors_header(tensors);
  file.append(std::as_bytes(std::span(header)));
  for (const LinearSpec* linear : model.architecture().linears()) {
    file.append(narrow(model.read_weights(*linear, {0, linear->rows}), FloatType::kF32));
  }
  file.commit();
}

void probe(const std::vector<std::string>& words, const Context& context) {
  const Cluster& cluster = context.worker.cluster;
  const StoredModel model = cluster.agreed([&] { return StoredModel(words.at(1)); });
  if (words.at(0) == "logits") return write_logits(context, model, words.at(2), words.at(3));
  if (cluster.is_root()) write_weights(model, words.at(2));
}

}  // namespace
}  // namespace shardpress

int main(int argc, char** argv) {
  using namespace shardpress;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const char* device = std::getenv("SHARDPRESS_TEST_DEVICE");
  return run_command(Cluster::join(), {device == nullptr ? "cpu" : device},
                     [&](const Context& context) { probe(words, context); });
}
