#include "data/samples/data_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/decoded_file.h"
#include "base/error.h"
#include "base/regex.h"
#include "base/strings.h"
#include "io/hdf5.h"

namespace shardpress {
namespace {

using namespace std::string_view_literals;

constexpr Index kInspectedBytes = 65536;

constexpr std::string_view kExport =
    R"(export it as JSON Lines, with one {"text": "..."} or {"input_ids": [...]} on each line)";
constexpr std::string_view kUnpack = "unpack it, and give the text or JSON Lines file inside";

struct ForeignFormat {
  std::string_view signature;
  std::string_view name;
  std::string_view remedy;
};

constexpr std::array kForeignFormats{
    ForeignFormat{"\x93NUMPY", "a NumPy array", kExport},
    ForeignFormat{"PAR1\x15", "a packed Parquet file", "unpack it"},
    ForeignFormat{"ARROW1\0"sv, "a packed Arrow file", "unpack it"},
    ForeignFormat{"\xFF\xFF\xFF\xFF", "a packed Arrow stream", "unpack it"},
    ForeignFormat{"\x89HDF", "a packed HDF5 file", "unpack it"},
    ForeignFormat{"\x1F\x8B", "packed twice", kUnpack},
    ForeignFormat{"\x28\xB5\x2F\xFD", "packed twice", kUnpack},
    ForeignFormat{"\xFD\x37zXZ", "an xz file", kUnpack},
    ForeignFormat{"BZh91AY&SY", "a bzip2 file", kUnpack},
    ForeignFormat{"PK\x03\x04", "a zip archive (or a PyTorch, NumPy or Office file)", kExport},
    ForeignFormat{"%PDF-", "a PDF document", "extract its text, for example with `pdftotext`"},
    ForeignFormat{"{\\rtf", "an RTF document", "save it as plain text in UTF-8"},
};

bool is_arrow_or_parquet(std::string_view start) {
  return start.starts_with("PAR1\x15") || start.starts_with("ARROW1\0"sv) ||
         start.starts_with("\xFF\xFF\xFF\xFF");
}

void refuse_foreign(const Path& path, std::string_view start, std::string_view extension) {
  for (const ForeignFormat& format : kForeignFormats) {
    if (!start.starts_with(format.signature)) continue;
    throw InputError(
        path, fmt::format("is {}, but data must be text, JSON, a table or HDF5", format.name),
        std::string(format.remedy));
  }
  refuse_placeholder(start, path);
  if (extension == ".h5" || extension == ".hdf5") {
    throw InputError(path, "is named as an HDF5 file, but is not one",
                     "copy or make it again, or rename it if it holds text");
  }
}

Index count_matches(const Regex& regex, std::string_view text) {
  Index count = 0;
  for (auto match = regex.find(text); match; match = regex.find(text, match->end)) ++count;
  return count;
}

// Token ids that are read as text would give the ids of their digits. A heading or a wrapper, as in
// `tensor([1, 2])`, must not hide them.
void refuse_ids_as_text(const Path& path, std::string_view start) {
  const Index words = count_matches(Regex(R"([^\s,;()[\]]+)", path), start);
  const Index numbers = count_matches(
      Regex(R"((?<![^\s,;()[\]])-?\d++(\.0*+|\.\d++e\+\d++)?(?![^\s,;()[\]]))", path), start);
  if (numbers < 2 || 10 * numbers < 9 * words) return;
  throw InputError(path, "looks like token ids, but would be read as plain text",
                   R"(write each sample as a line {"input_ids": [1, 2, 3]}; or, if the numbers )"
                   R"(are the text, as {"text": "..."})");
}

}  // namespace

std::string suggest_helper(const SampleRequest& request) {
  std::error_code ignored;
  Path beside =
      std::filesystem::exists(request.data, ignored) ? request.data : request.data.filename();
  const std::string ids = shell_word(beside.replace_extension(".ids.jsonl").native());
  return fmt::format(
      "run `shardpress-ids {} {} {}`, which is beside this program, and use {} as the data",
      shell_word(request.model.native()), shell_word(request.data.native()), ids, ids);
}

std::string content_extension(const Path& file) {
  const Path name = lower_case(file.filename().string());
  const Path last = name.extension();
  return (last == ".gz" || last == ".zst" || last == ".zstd" ? name.stem() : name).extension();
}

DataFormat detect_format(const InputFile& file) {
  if (is_hdf5(file)) return DataFormat::kHdf5;
  if (is_arrow_or_parquet(file.first_bytes())) return DataFormat::kTable;
  std::string start = DecodedFile(file).next_block().substr(0, kInspectedBytes);
  const std::string extension = content_extension(file.path());
  refuse_foreign(file.path(), start, extension);
  if (extension == ".csv" || extension == ".tsv" || extension == ".parquet" ||
      extension == ".arrow")
    return DataFormat::kTable;

  // The patterns need valid UTF-8 and look at ASCII only.
  std::ranges::replace_if(start, [](char byte) { return (byte & 0x80) != 0; }, '?');
  std::ranges::replace(start, '\r', '\n');
  const auto pattern = [&](const char* source) { return Regex(source, file.path()); };

  const bool is_named_json =
      extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
  if (pattern(is_named_json
                  ? R"(\A[ \t\n]*\[)"
                  : R"(\A[ \t\n]*\[[\s\[]*+(\{\s*"|"([^"\\\n]|\\.)*+"\s*[,\]]|\d+\s*,\s*\d+\s*,))")
          .find(start))
    return DataFormat::kJsonArray;
  if (is_named_json || pattern(R"(\A\s*\{\s*["'])").find(start)) return DataFormat::kJsonLines;
  // A title or a damaged first line must not turn JSON Lines into prose.
  const Index objects = count_matches(pattern(R"((?m)^ *\{ *"[^"\n]*" *:)"), start);
  const Index lines = count_matches(pattern(R"((?m)^\h*\S)"), start);
  if (objects > 0 && 2 * objects >= lines) return DataFormat::kJsonLines;
  refuse_ids_as_text(file.path(), start);
  return DataFormat::kPlainText;
}

}  // namespace shardpress
