#include "recipe/job.h"

#include <nlohmann/json.hpp>

#include "base/dtype.h"
#include "base/fields.h"
#include "base/strings.h"
#include "recipe/document.h"
#include "recipe/format_options.h"
#include "recipe/method_keys.h"

namespace shardpress {
namespace {

constexpr const char* kUnnamed = "the job";

std::optional<Path> read_path(const Fields& fields, const std::string& key) {
  if (!fields.has(key)) return std::nullopt;
  if (fields.text(key).empty()) throw fields.error(key, "is empty", "give a file, or remove it");
  return fields.text(key);
}

void read_calibration(const Fields& calibration, Job& job) {
  job.data = read_path(calibration, "data");
  job.samples = calibration.count("samples");
  if (calibration.has("length")) job.length = calibration.count("length");
  job.seed = calibration.integer("seed");
  job.float32 = calibration.text("precision") == "float32";
  job.held_out = calibration.number("held_out");
  job.statistics = read_path(calibration, "statistics");
}

void check_calibration(const Fields& fields, const Job& job) {
  const Method& method = job.method;
  if (!method.needs_calibration()) return;
  if (!job.data && !job.statistics && !job.is_dry_run) {
    throw InputError(job.name, "needs calibration data, and names none",
                     "add --calibration FILE, with plain text, JSON Lines or HDF5");
  }
  if (!job.statistics) return;
  const auto refuse = [&](const std::string& what, const std::string& remedy) {
    throw fields.error("calibration.statistics", "cannot stand in for the forward pass of " + what,
                       remedy + ", or calibrate on the text instead");
  };
  if (method.correction) refuse("error correction", "remove 'correct'");
  if (method.smoothing) refuse("smoothing", "remove 'smooth'");
  if (job.held_out > 0) refuse("held-out samples", "use --set calibration.held_out=0");
  if (method.inputs != Inputs::kDense) {
    refuse("a job whose inputs are compressed", "use --set calibration.inputs=dense");
  }
}

void read_format(const Fields& fields, Job& job) {
  job.format = find_format(fields.text("format"));
  const Fields options = fields.object("format_options");
  job.format_options = read_format_options(options, *job.format);
  if (job.format_options.is_mtp) job.include.emplace_back("re:.*mtp_block", job.name);
  if (!options.has("tp")) job.format_options.tp = job.serve_tp;
  if (job.serve_tp != 1 && job.serve_tp != job.format_options.tp)
    throw options.error("tp", "contradicts 'serve_tp'", "remove one of the two");
  job.serve_tp = job.format_options.tp;
}

void read_storage(const Fields& fields, Job& job) {
  job.dtype = float_type_named(fields.text("dtype"));
  job.serve_tp = fields.count("serve_tp");
  job.engine = fields.text("engine");
  job.copy = fields.texts("copy");
  const std::string size = fields.is_text("max_shard_size")
                               ? fields.text("max_shard_size")
                               : std::to_string(fields.integer("max_shard_size"));
  const std::optional<Index> bytes = parse_size(size);
  if (!bytes) {
    throw fields.error("max_shard_size", "is '" + size + "', which is not a size",
                       "give bytes, or a size such as 5GB or 2GiB");
  }
  job.max_shard_bytes = *bytes;
}

Job interpret(const std::string& name, const std::shared_ptr<const Json>& document,
              bool is_dry_run) {
  const Fields fields(*document, name);
  Job job{.name = name,
          .model = fields.text("model", ""),
          .output = fields.text("output", ""),
          .is_dry_run = is_dry_run,
          .document = document};
  if (job.model.empty() || (job.output.empty() && !is_dry_run)) {
    throw InputError(
        name, job.model.empty() ? "names no model" : "names no output",
        "run `shardpress compress MODEL OUTPUT`, or set 'model' and 'output' in the job");
  }
  read_calibration(fields.object("calibration"), job);
  read_method(*document, job);
  for (const std::string& entry : fields.texts("ignore")) job.ignore.emplace_back(entry, name);
  for (const std::string& entry : fields.texts("include")) job.include.emplace_back(entry, name);
  read_storage(fields, job);
  read_format(fields, job);
  check_calibration(fields, job);
  return job;
}

}  // namespace

std::vector<Path> Job::input_files() const {
  std::vector<Path> files;
  if (!is_recipe && name != kUnnamed) files.emplace_back(name);
  if (data) files.push_back(*data);
  if (statistics) files.push_back(*statistics);
  return files;
}

Job read_job(const JobRequest& request) {
  Job job = interpret(request.job.empty() ? kUnnamed : request.job,
                      std::make_shared<const Json>(assemble_document(request)), request.is_dry_run);
  job.is_recipe = names_recipe(request.job);
  job.is_continued = request.is_continued;
  return job;
}

}  // namespace shardpress
