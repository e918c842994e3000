#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "device/phase_clock.h"
#include "recipe/built_in.h"
#include "report/html.h"
#include "report/quality.h"
#include "report/report.h"

namespace shardpress {
namespace {

using Rows = std::vector<std::vector<Html>>;

std::string percent(double share) { return fmt::format("{:.1f}%", 100 * share); }
std::string seconds(double time) { return fmt::format("{:.1f} s", time); }
std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

Html paragraph(const Html& content) { return element("p", content); }
Html section(const char* heading, const Html& content) {
  return element("section", element("h2", heading) + content) + "\n";
}

// Experts share their block's cells.
HeatMap map_modules(const Json& report, const std::string& key) {
  HeatMap map;
  for (const Json& module : report.at("modules")) {
    if (!module.value(key, Json()).is_number()) continue;
    const std::string name = module.at("name");
    const std::string prefix = block_of(name).value_or(NumberedBlock{}).prefix;
    map.add(prefix.substr(0, prefix.rfind('.')), without_numbers(name.substr(prefix.size())),
            module.at(key), name);
  }
  return map;
}

Html describe_size(const Json& report) {
  const Index before = report.at("source_bytes");
  const Index after = report.at("output_bytes");
  const auto row = [&](const char* label, Index bytes) -> std::vector<Html> {
    const auto size = static_cast<double>(bytes);
    return {label, format_bytes(bytes), percent(size / static_cast<double>(before)),
            bar(size / static_cast<double>(std::max(before, after)))};
  };
  return section(
      "Size", table_of({{"", "Tensors", "Share", ""}, row("Before", before), row("After", after)}));
}

Html describe_quality(const Json& report) {
  const Json& quality = report.at("quality");
  if (quality.is_null()) {
    return section("Quality", paragraph("This job did not measure it. shardpress eval does, and so "
                                        "does a job with --eval."));
  }
  Rows rows{{"Measure", "Value"}};
  for (const auto& [name, value] : quality_figures(quality)) rows.push_back({name, value});
  return section("Quality",
                 paragraph("The output and its source were run " + describe_scored(quality) + ".") +
                     table_of(rows));
}

Html describe_target(const Json& report) {
  if (!report.contains("target_size")) return {};
  const Json& target = report.at("target_size");
  LogChart chart{
      .marked = {target.at("bytes"), std::max(target.at("estimated_kl").get<double>(), 1e-9)}};
  for (const Json& point : target.at("curve")) {
    if (point.at("kl") > 0) chart.curve.push_back({point.at("bytes"), point.at("kl")});
  }
  const Json sets{{"modules", target.at("sets")}};
  return section(
      "KL against size",
      paragraph("The survey's estimate of the least KL at each size. The dot is this output, which "
                "takes " +
                format_bytes(target.at("bytes")) + " of " +
                format_bytes(target.at("target_bytes")) +
                ". The survey leaves out error correction, so shardpress eval may find less.") +
          chart.draw("KL against size",
                     [](double bytes) { return format_bytes(std::llround(bytes)); }) +
          paragraph("The bits per weight of each set of layers, with their scales:") +
          map_modules(sets, "bits").draw([](double bits) { return fmt::format("{:.2f}", bits); }));
}

Html describe_worst(const Advice& advice) {
  if (advice.worst.empty()) return {};
  Rows rows{{"Module", "Error"}};
  for (const Advice::Loss& loss : advice.worst)
    rows.push_back({element("code", loss.module), percent(loss.error)});
  Html content = table_of(rows);
  if (!advice.entry.empty()) {
    content +=
        paragraph("This entry for the job's " + element("code", advice.job_key) + " keeps them " +
                  (advice.job_key == "ignore" ? "as they were" : "at 8 bits") +
                  ", with the layers that engines fuse them with:") +
        element("pre", advice.entry, {{"id", "entry"}});
  }
  if (const Advice::Loss& expert = advice.worst_expert; !expert.module.empty()) {
    content += paragraph("Among the experts, the worst is " + element("code", expert.module) +
                         ", at " + percent(expert.error) +
                         ". Loaders read all experts in one way, so none can be spared alone.");
  }
  return section("Worst modules", content);
}

Html describe_error(const Json& report, const Advice& advice) {
  if (advice.error_key.empty())
    return section(
        "Error",
        paragraph("This job measures none. shardpress diff compares the result with its source."));
  const char* meaning =
      advice.error_key == "output_error"
          ? "The change in each layer's output on the calibration data, relative to that output."
          : "The change in a sample of each layer's weights, relative to them. The job saw no "
            "data.";
  return section("Error",
                 paragraph(Html(meaning) + " A cell for several experts shows the worst.") +
                     map_modules(report, advice.error_key).draw(percent));
}

Html describe_sparsity(const Json& report) {
  double zeros = 0;
  double weights = 0;
  for (const Json& module : report.at("modules")) {
    const double size = module.at("rows").get<double>() * module.at("columns").get<double>();
    zeros += module.at("sparsity").get<double>() * size;
    weights += size;
  }
  if (weights == 0) return {};
  return section(
      "Sparsity",
      paragraph(percent(zeros / weights) +
                " of the compressed layers' weights are zero, by pruning or by rounding.") +
          element("details",
                  element("summary", "By layer") + map_modules(report, "sparsity").draw(percent)));
}

Html describe_experts(const Json& report) {
  constexpr std::size_t kMostLabelled = 16;
  HeatMap map;
  std::map<std::string, std::size_t> counts;
  std::size_t widest = 0;
  for (const Json& expert : report.at("experts")) {
    const std::string name = expert.at("name");
    const std::string block = name.substr(0, name.rfind('.'));
    map.add(block, std::string(last_part(name)), expert.at("tokens"), name);
    widest = std::max(widest, ++counts[block]);
  }
  if (map.empty()) return {};
  return section("Tokens per expert",
                 map.draw([](double tokens) { return fmt::format("{:.0f}", tokens); },
                          widest <= kMostLabelled));
}

Html describe_fallbacks(const Json& report) {
  constexpr std::size_t kMostOpen = 12;
  Rows rows{{"Module or expert", "What was done"}};
  for (const char* list : {"modules", "experts"}) {
    for (const Json& each : report.at(list)) {
      if (each.at("fallback").is_null()) continue;
      rows.push_back({element("code", text_of(each.at("name"))), text_of(each.at("fallback"))});
    }
  }
  Html content = rows.size() == 1 ? paragraph("No fallbacks.") : table_of(rows);
  if (rows.size() > kMostOpen)
    content =
        element("details", element("summary", counted(std::ssize(rows) - 1, "fallback")) + content);
  Html warnings;
  for (const Json& warning : report.at("warnings")) warnings += element("li", text_of(warning));
  return section("Fallbacks and warnings",
                 content + (report.at("warnings").empty() ? paragraph("No warnings.")
                                                          : element("ul", warnings)));
}

Html describe_time(const Json& report) {
  HeatMap map;
  for (const Json& rank : report.at("ranks")) {
    const std::string row = "rank " + text_of(rank.at("rank"));
    double rest = report.at("seconds");
    for (const std::string_view name : kPhaseNames) {
      const std::string phase(name);
      const double time = rank.at("phases").at(phase);
      if (!report.at("tile_rows").is_null()) map.add(row, phase, time, phase);
      rest -= time;
    }
    const char* label = report.at("tile_rows").is_null() ? "streaming" : "the rest";
    map.add(row, label, std::max(rest, 0.0), label);
  }
  const char* remark =
      report.at("resumed").is_null() ? "." : ", after earlier runs had done a part.";
  return section("Time", paragraph("This run took " + seconds(report.at("seconds")) + remark) +
                             map.draw(seconds));
}

Html describe_memory(const Json& report) {
  const auto size = [](const Json& bytes) { return bytes.is_null() ? "" : format_bytes(bytes); };
  Rows rows{{"Rank", "Host", "Peak", "Budget", "", "Scratch", "GPU peak"}};
  for (const Json& rank : report.at("ranks")) {
    const Json& peak = rank.at("peak_memory_bytes");
    const Json& budget = rank.at("memory_budget_bytes");
    rows.push_back({text_of(rank.at("rank")), text_of(rank.at("host")), size(peak), size(budget),
                    peak.is_null() ? Html() : bar(peak.get<double>() / budget.get<double>()),
                    size(rank.at("scratch_bytes")), size(rank.at("peak_device_bytes"))});
  }
  if (report.at("ranks").front().at("peak_device_bytes").is_null()) {
    for (std::vector<Html>& row : rows) row.pop_back();
  }
  return section("Memory", table_of(rows));
}

Html describe_notes(const Json& report) {
  Html notes;
  for (const Json& note : report.at("notes")) notes += element("li", text_of(note));
  return report.at("notes").empty() ? Html() : section("Notes", element("ul", notes));
}

Html describe_engines(const Json& report) {
  Rows rows{{"Engine", "With this output"}};
  for (const Engine engine : kEngines)
    rows.push_back({key_of(engine), text_of(report.at("engines").at(key_of(engine)))});
  return section("Engines", table_of(rows));
}

Html describe_files(const Json& report) {
  Html content;
  for (const auto& [key, label] : {std::pair("files_copied", "Copied from the source: "),
                                   {"files_left_behind", "Left behind: "}}) {
    if (!report.at(key).empty()) content += paragraph(label + list_names(report.at(key)) + ".");
  }
  return content.markup().empty() ? Html() : section("Other files", content);
}

Html describe_commands(const Advice& advice) {
  Html content = paragraph(
      "Run these in the folder that holds the output. They name the source and the data as if "
      "those lay there too, so put in their paths if they do not.");
  for (const auto& [purpose, line] : advice.commands)
    content += paragraph(purpose + ":") + element("pre", line, {{"class", "command"}});
  return section("Commands", content);
}

Html describe_run(const Json& report, const std::string& method) {
  const Json& program = report.at("program");
  const Json& data = report.at("calibration");
  return paragraph(element("code", text_of(report.at("source"))) + " with " + method +
                   (data.is_null()
                        ? std::string(", without calibration.")
                        : ", calibrated on " + counted(data.at("tokens"), "token") + ".")) +
         element("p",
                 fmt::format("shardpress {}; {}; {}", text_of(program.at("version")),
                             text_of(program.at("device")), text_of(program.at("mpi"))),
                 {{"class", "faint"}});
}

}  // namespace

std::string make_report_page(const Json& report, const Advice& advice, const std::string& method) {
  const std::string& title = advice.name;
  const Html body = element("h1", title) + describe_run(report, method) + describe_engines(report) +
                    describe_notes(report) + describe_size(report) + describe_quality(report) +
                    describe_target(report) + describe_worst(advice) + describe_fallbacks(report) +
                    describe_error(report, advice) + describe_sparsity(report) +
                    describe_experts(report) + describe_time(report) + describe_memory(report) +
                    describe_files(report) + describe_commands(advice);
  return fmt::format(R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
{}
<style>
{}</style>
{}
</html>
)",
                     element("title", title + ": shardpress report").markup(), report_style(),
                     element("body", body).markup());
}

}  // namespace shardpress
