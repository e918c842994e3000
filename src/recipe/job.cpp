#include "recipe/job.h"

#include <fmt/format.h>

#include <charconv>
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

std::vector<DataFile> read_data_files(const Fields& calibration, const Job& job) {
  if (!calibration.is_list("data")) {
    const std::optional<Path> path = read_path(calibration, "data");
    return path ? std::vector<DataFile>{{*path}} : std::vector<DataFile>();
  }
  std::vector<DataFile> files;
  double total = 0;
  for (const Json& item : job.document->at("calibration").at("data")) {
    const Json entry = item.is_string() ? Json{{"path", item}} : item;
    const Fields fields(entry, job.name, fmt::format("calibration.data[{}].", files.size()));
    const std::optional<Path> path = read_path(fields, "path");
    if (!path) throw fields.error("path", "is missing", "give the file's name there");
    total += files.emplace_back(DataFile{*path, fields.number("share", 1)}).share;
  }
  for (DataFile& file : files) file.share /= total;
  return files;
}

// No model fits in so few bytes, so a small number without a unit means bits.
TargetSize read_target_size(const Fields& fields) {
  constexpr double kMostBits = 32;
  const std::string text = fields.is_text("target_size")
                               ? lower_case(fields.text("target_size"))
                               : fmt::format("{:f}", fields.number("target_size"));
  if (text == "mix") {
    if (fields.text("format") == "gguf") return {.is_of_mix = true};
    throw fields.error("target_size", "is 'mix', which only the format gguf has",
                       "give a size such as 40GB, or one of GGUF's schemes");
  }
  double number = 0;
  const char* unit = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  if (text.find("bit") != text.npos || text.ends_with("bpw") ||
      (*unit == 0 && number <= kMostBits)) {
    if (number > 0 && number <= kMostBits) return {.bits = number};
  } else if (const std::optional<Index> bytes = parse_size(text)) {
    return {*bytes};
  }
  throw fields.error("target_size", "is '" + text + "', which is not a size",
                     "give one such as 40GB, or up to 32 bits per weight, such as 4.5");
}

void read_model_steps(const Fields& fields, Job& job) {
  if (fields.has("rotate")) job.rotation = fields.object("rotate").integer("seed");
  if (fields.has("prune_experts")) {
    const Fields section = fields.object("prune_experts");
    job.expert_pruning = {section.number("fraction"), section.text("score") == "mean"};
  }
  if (fields.has("target_size")) job.target_size = read_target_size(fields);
}

// Why saved statistics cannot replace the job's forward pass, and the remedy; nothing if they can.
std::optional<Complaint> why_statistics_fall_short(const Job& job) {
  const Method& method = job.method;
  if (job.expert_pruning) return {{"the experts' scores", "remove 'prune_experts'"}};
  if (method.correction) return {{"error correction", "remove 'correct'"}};
  if (method.smoothing) return {{"smoothing", "remove 'smooth'"}};
  if (job.held_out > 0) return {{"held-out samples", "use --set calibration.held_out=0"}};
  if (method.inputs == Inputs::kDense) return std::nullopt;
  return {{"a job whose inputs are compressed", "use --set calibration.inputs=dense"}};
}

void read_calibration(const Fields& calibration, Job& job) {
  job.data = read_data_files(calibration, job);
  if (calibration.has("generate")) {
    job.generated_share = calibration.object("generate").number("share");
    job.generated_length = calibration.object("generate").count("length");
  }
  job.samples = calibration.count("samples");
  if (calibration.has("length")) job.length = calibration.count("length");
  job.seed = calibration.integer("seed");
  job.float32 = calibration.text("precision") == "float32";
  job.held_out = calibration.number("held_out");
  job.statistics = read_path(calibration, "statistics");
}

std::optional<QualityCheck> read_quality_check(const Fields& fields, const Job& job) {
  if (!fields.has("eval")) return job.is_continued ? std::nullopt : std::optional(QualityCheck());
  const Fields section = fields.object("eval");
  if (section.flag("skip", false)) return std::nullopt;
  return {{read_path(section, "data"), section.count("samples"), true}};
}

void check_calibration(const Fields& fields, const Job& job) {
  if (!job.needs_calibration()) return;
  if (job.data.empty() && !job.statistics && !job.is_dry_run) {
    throw InputError(job.name, "needs calibration data, and names none",
                     "add --calibration FILE, with text, chats or token ids");
  }
  const std::optional<Complaint> lack = why_statistics_fall_short(job);
  if (!job.statistics || !lack) return;
  throw fields.error("calibration.statistics",
                     "cannot stand in for the forward pass of " + lack->cause,
                     lack->remedy + ", or calibrate on the text instead");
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
          .repack_w4a8 = options.flag("repack_w4a8", false),
          .is_pure = options.flag("pure", false)};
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

/// `job` has what the document does not say.
Job interpret(Job job) {
  const std::string& name = job.name;
  const std::shared_ptr<const Json>& document = job.document;
  const bool is_dry_run = job.is_dry_run;
  const Fields fields(*document, name);
  job.model = fields.text("model", "");
  job.output = fields.text("output", "");
  if (job.model.empty() || (job.output.empty() && !is_dry_run)) {
    throw InputError(
        name, job.model.empty() ? "names no model" : "names no output",
        "run `shardpress compress MODEL OUTPUT`, or set 'model' and 'output' in the job");
  }
  read_calibration(fields.object("calibration"), job);
  job.quality_check = read_quality_check(fields, job);
  read_model_steps(fields, job);
  read_method(*document, job);
  // Kept statistics serve a size's survey alone, unless they must stand in for the data too.
  if (fields.has("target_size") && job.statistics) {
    job.survey_file = job.statistics;
    if (!job.data.empty() || !job.method.needs_calibration() || why_statistics_fall_short(job))
      job.statistics.reset();
  }
  for (const std::string& entry : fields.texts("ignore")) job.ignore.emplace_back(entry, name);
  for (const std::string& entry : fields.texts("include")) job.include.emplace_back(entry, name);
  for (const std::string& entry : fields.object("smooth").texts("layers"))
    job.smoothing_matches.emplace_back(entry, name);
  job.matches_loaded_names = fields.text("matching", "") == "transformers";
  job.base_model = fields.text("base_model", "");
  read_storage(fields, job);
  read_format(fields, job);
  check_calibration(fields, job);
  return job;
}

}  // namespace

std::vector<Path> Job::input_files() const {
  std::vector<Path> files;
  if (!is_recipe && name != kUnnamed) files.emplace_back(name);
  for (const DataFile& file : data) files.push_back(file.path);
  if (statistics || survey_file) files.push_back(statistics ? *statistics : *survey_file);
  if (quality_check && quality_check->data) files.push_back(*quality_check->data);
  return files;
}

Job read_job(const JobRequest& request) {
  std::vector<std::string> remarks;
  auto document = std::make_shared<const Json>(assemble_document(request, remarks));
  return interpret({.name = request.job.empty() ? kUnnamed : request.job,
                    .is_dry_run = request.is_dry_run,
                    .remarks = std::move(remarks),
                    .is_recipe = names_recipe(request.job),
                    .is_continued = request.is_continued,
                    .document = std::move(document)});
}

Job revise_job(const Job& job, Json document) {
  if (!job.statistics) document["calibration"].erase("statistics");
  return interpret({.name = job.name,
                    .is_dry_run = job.is_dry_run,
                    .target_size = job.target_size,
                    .survey_file = job.survey_file,
                    .known_samples = job.known_samples,
                    .known_scored = job.known_scored,
                    .kept_experts = job.kept_experts,
                    .is_recipe = job.is_recipe,
                    .document = std::make_shared<const Json>(std::move(document))});
}

std::string describe_stages(const Job& job, const Method& method) {
  std::vector<std::string> stages;
  if (job.expert_pruning)
    stages.push_back(fmt::format("{:g}% fewer experts", 100 * job.expert_pruning->fraction));
  if (job.rotation) stages.emplace_back("a rotation");
  if (job.document->contains("target_size")) {
    stages.emplace_back("the mix of schemes that a survey finds best");
  } else if (std::string own = method.describe(); !own.empty()) {
    stages.push_back(std::move(own));
  }
  return join(stages, ", ");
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
