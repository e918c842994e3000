#include "recipe/job.h"

#include <nlohmann/json.hpp>

#include "base/dtype.h"
#include "base/fields.h"
#include "base/strings.h"
#include "recipe/document.h"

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

// The schema has checked the values.
FormatOptions read_format_options(const Fields& options, const OutputFormat& format) {
  const std::vector<std::string>& keys = format.options;
  const bool later_names =
      options.text("names", format.prefers_later_names ? "later" : "early") == "later";
  for (const std::string& key : options.keys()) {
    if (std::ranges::count(keys, key) == 0) {
      throw options.error(key, "is no option of the format " + std::string(format.name),
                          keys.empty() ? "leave it out" : "that takes " + join(keys, ", "));
    }
    if (!later_names && (key.ends_with("_concat") || key == "use_rearrange_rope"))
      throw options.error(key, "applies to the later names only", "set the option names=later");
  }
  return {.tp = options.count("tp", 1),
          .pp = options.count("pp", 1),
          .later_names = later_names,
          .qkv_concat = options.flag("qkv_concat", true),
          .mlp_concat = options.flag("mlp_concat", true),
          .rearrange_rope = options.flag("use_rearrange_rope", false),
          .crc = options.flag("crc", false),
          .use_ep = options.flag("use_ep", true),
          .is_mtp = options.text("draft_type", "") == "mtp",
          .interleaved_gate = options.flag("interleaved_gate", false),
          .repack_w4a8 = options.flag("repack_w4a8", false)};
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

FormatOptions parse_format_options(const std::vector<std::string>& settings,
                                   const OutputFormat& format) {
  Json document = Json::object();
  for (const std::string& setting : settings)
    apply_setting(document, "format_options." + setting, "--option " + setting);
  const Json options = document.value("format_options", Json::object());
  return read_format_options(Fields(options, "the command line"), format);
}

}  // namespace shardpress
