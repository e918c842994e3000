#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/arguments.h"
#include "models/tensor_names.h"
#include "plan/serving.h"
#include "tools/inspect.h"
#include "tools/source.h"

namespace shardpress {
namespace {

using Row = std::vector<std::string>;

// Totals over a set of tensors.
struct Total {
  Index tensors = 0;
  Index weights = 0;
  Index bytes = 0;
  Census census;

  void add(const LogicalTensor& tensor, const Census& found) {
    ++tensors;
    weights += tensor.scales_activations ? 0 : tensor.elements();
    bytes += tensor.stored_bytes;
    census.add(found);
  }

  [[nodiscard]] Json json() const {
    const auto ratio = [](Index part, Index whole) {
      return whole == 0 ? Json() : Json(static_cast<double>(part) / static_cast<double>(whole));
    };
    return {{"weights", weights},
            {"bytes", bytes},
            {"bits_per_weight", ratio(8 * bytes, weights)},
            {"sparsity", ratio(census.zeros, census.values)},
            {"two_of_four", census.is_two_of_four()},
            {"non_finite", census.non_finite}};
  }

  // Appends the columns for the count, the size, the bits per weight and the zeros to `row`.
  [[nodiscard]] Row after(Row row) const {
    const Json figures = json();
    const Json& bits = figures.at("bits_per_weight");
    const Json& sparsity = figures.at("sparsity");
    std::string zeros =
        sparsity.is_null() ? "" : fmt::format("{:.1f}%", 100 * sparsity.get<double>());
    if (census.is_two_of_four()) zeros += ", 2:4";
    if (census.non_finite > 0) zeros += fmt::format("; {} not finite", census.non_finite);
    row.insert(row.end(), {std::to_string(tensors), format_bytes(bytes),
                           bits.is_null() ? "" : fmt::format("{:.2f}", bits.get<double>()), zeros});
    return row;
  }
};

struct Findings {
  Total all;
  /// `schemes` is keyed by storage; `kinds` by the name without numbers, the shape and the storage.
  std::map<Row, Total> schemes;
  std::map<Row, Total> kinds;
  Json tensors = Json::array();
  std::optional<std::vector<Index>> degrees;

  void add(const LogicalTensor& tensor, const Census& census) {
    const std::string storage = tensor.storage();
    all.add(tensor, census);
    schemes[{storage}].add(tensor, census);
    kinds[{without_numbers(tensor.name), format_shape(tensor.shape), storage}].add(tensor, census);
  }
};

Json tensor_json(const LogicalTensor& tensor, const Census& census) {
  Total total;
  total.add(tensor, census);
  Json entry = total.json();
  entry["name"] = tensor.name;
  entry["shape"] = tensor.shape;
  entry["dtype"] = tensor.dtype.name;
  entry["storage"] = tensor.storage();
  entry["stored"] = tensor.stored;
  return entry;
}

std::string findings_json(const Findings& findings) {
  Json result = findings.all.json();
  result["version"] = 1;
  result["serving_degrees"] = findings.degrees ? Json(*findings.degrees) : Json();
  result["tensors"] = findings.tensors;
  result["schemes"] = Json::object();
  for (const auto& [key, total] : findings.schemes) {
    Json& entry = result["schemes"][key.front()] = total.json();
    entry["tensors"] = total.tensors;
  }
  return pretty(result);
}

std::string table(Row heads, const std::map<Row, Total>& totals) {
  heads.insert(heads.end(), {"count", "size", "bits/weight", "zeros"});
  std::vector<Row> rows{heads};
  for (const auto& [key, total] : totals) rows.push_back(total.after(key));
  std::vector<std::size_t> widths(heads.size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      text += fmt::format("{:{}}", row[i], widths[i] + 2);
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text + "\n";
}

std::string findings_text(const Findings& findings) {
  std::map<Row, Total> schemes = findings.schemes;
  schemes[{"(all)"}] = findings.all;
  return table({"tensor", "shape", "stored as"}, findings.kinds) + table({"stored as"}, schemes) +
         fmt::format("weights: {}\ntensor-parallel degrees that fit: {}\n", findings.all.weights,
                     findings.degrees ? fmt::to_string(fmt::join(*findings.degrees, ", "))
                                      : "unknown, since no config.json gives the heads");
}

}  // namespace

void run(const InspectArguments& arguments, const Context& context) {
  const Cluster& cluster = context.worker.cluster;
  const LogicalCheckpoint source = open_on_all_ranks(context.host(), arguments.checkpoint);
  Findings findings;
  findings.degrees = cluster.agreed([&] { return serving_degrees(source); });
  const std::vector<Census> censuses = take_census(context.host(), source);
  auto census = censuses.begin();
  for (const auto& [name, tensor] : source.tensors()) {
    if (!cluster.is_root()) break;
    if (arguments.json) findings.tensors.push_back(tensor_json(tensor, *census));
    findings.add(tensor, *census++);
  }
  context.print(arguments.json ? findings_json(findings) : printable(findings_text(findings)));
}

}  // namespace shardpress
