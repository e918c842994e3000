#include "recipe/job.h"

#include "formats/compressed_tensors/quantized_layout.h"
#include "recipe/built_in.h"
#include "support/helpers.h"

namespace shardpress {
namespace {

using testing::HasSubstr;

Job job_with(const std::vector<std::string>& settings, const std::string& job = {}) {
  return read_job({.job = job,
                   .settings = settings,
                   .calibration = "text.txt",
                   .model = "model",
                   .output = "output"});
}

TEST(Job, EveryRecipeAndEverySchemeIsAccepted) {
  for (const auto& recipe : recipes()) {
    // A setting has the whole document checked against the schema.
    EXPECT_EQ(job_with({"strict=true"}, recipe.first).name, recipe.first);
  }
  for (const Scheme& scheme : schemes()) {
    const Job job = job_with({"quantize.scheme=" + std::string(scheme.name)});
    EXPECT_EQ(job.method.quantization->scheme.name, scheme.name);
  }
}

TEST(Job, TheSchemaNamesExactlyTheFormatsThatJobsCanWrite) {
  std::vector<std::string> rows;
  for (const OutputFormat& format : output_formats()) {
    if (!format.has_last_pass() || format.check != nullptr) rows.emplace_back(format.name);
  }
  const std::vector<std::string> names = Json::parse(job_schema())["properties"]["format"]["enum"];
  EXPECT_THAT(rows, testing::UnorderedElementsAreArray(names));
}

TEST(Job, EverySchemeHasACodec) {
  for (const Scheme& scheme : schemes())
    EXPECT_NE(QuantizedLayout::of(scheme).codec(), nullptr) << scheme.name;
}

TEST(Job, VersionOneHasTheseDefaults) {
  const Job job = job_with({"quantize.method=gptq", "prune={}"});
  EXPECT_EQ(job.samples, 128);
  EXPECT_EQ(job.seed, 0);
  EXPECT_EQ(job.max_shard_bytes, 5'000'000'000);
  EXPECT_EQ(job.method.inputs, Inputs::kCompressed);
  EXPECT_EQ(job.method.quantization->scheme.name, "W4A16");
  EXPECT_EQ(job.method.quantization->hessian_options.damping, 0.01);
  EXPECT_TRUE(job.method.quantization->hessian_options.activation_order);
  EXPECT_TRUE(job.method.pruning->uses_activations());
  EXPECT_EQ(job.method.pruning->sparsity, 0.5);
}

TEST(Job, FilePathsAreRelativeToTheFileAndFlagsWin) {
  const TemporaryFolder folder;
  std::filesystem::create_directory(folder.path() / "llama");
  const Path file = folder.add("job.json",
                               "\xEF\xBB\xBF"
                               R"({"model": "llama", "output": "out", // a comment
      "calibration": {"data": "text.txt"}, "quantize": {"scheme": "w8a8"}, "prune": {}})");
  const Job job = read_job({.job = file, .settings = {"output=here", "prune=null"}});
  EXPECT_EQ(job.model, folder.path() / "llama");
  EXPECT_EQ(job.data.at(0).path, folder.path() / "text.txt");
  EXPECT_EQ(job.output, "here");
  EXPECT_EQ(job.method.quantization->scheme.name, "W8A8");
  EXPECT_FALSE(job.method.pruning);
}

TEST(Job, RemovingAKeyAddsNoStage) {
  EXPECT_FALSE(job_with({"prune.pattern=null"}, "w4a16-gptq").method.pruning);
  EXPECT_FALSE(job_with({"prune.pattern=null"}, "wanda-2of4").method.pruning->pattern);
}

TEST(Job, MistakesAreNamed) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{}, "neither quantizes nor prunes"},
      {{"quantize"}, "KEY=VALUE"},
      {{"quantize.shceme=FP8"}, "did you mean 'quantize.scheme'"},
      {{"group_size=64"}, "did you mean 'quantize.group_size'"},
      {{"quantize.scheme=W4"}, "one of W4A16, W4A16_ASYM"},
      {{"quantize.group_size=64.5"}, "of type integer"},
      {{"quantize.scheme=W8A8", "quantize.group_size=64"}, "has no groups"},
      {{"prune.sparsity=50"}, "such as 0.5"},
      {{"prune.pattern=2of4"}, "N:M"},
      {{"prune.pattern=4:4"}, "prunes nothing"},
      {{"prune.pattern=1:4", "prune.sparsity=0.25"}, "means 0.75"},
      {{"prune.pattern=2:4", "prune.scope=model"}, "contradicts"},
      {{"prune.pattern=2:4", "prune.owl={}"}, "contradicts"},
      {{"prune.scope=model", "prune.owl={}"}, "would both set"},
      {{"prune.method=sparsegpt", "prune.pattern=32:64"}, "at most 32"},
      {{"smooth.strength=0.5"}, "AWQ searches"},
      {{"smooth={}", "correct={}"}, "no pruning or quantization"},
      {{"prune={}", "correct={}", "calibration.inputs=dense"}, "compressed model's inputs"},
      {{"quantize={}", R"(keep=["masks"])"}, "does not prune"},
      {{"prune={}", "calibration.statistics=s.h5"}, "calibration.inputs=dense"},
      {{"smooth={}", "calibration.statistics=s.h5"}, "remove 'smooth'"},
      {{"prune={}", "max_shard_size=big"}, "5GB"},
      {{"quantize.group_size=0"}, "-1 for a whole row"},
      {{"model" + repeated(".a", 50'000) + "=1"}, "limit of 128 levels of nesting"},
      {{"prune.pattern=2:\xF0"}, "N:M"},
      {{"quantize={}", "calibration.statistics="}, "'calibration.statistics' is empty"},
      {{"version=2"}, "one of 1"}};
  for (const auto& mistake : cases) {
    EXPECT_THAT(refusal_of([&] { return job_with(mistake.first); }), HasSubstr(mistake.second));
  }
}

}  // namespace
}  // namespace shardpress
