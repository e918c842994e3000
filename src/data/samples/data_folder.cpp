#include "data/samples/data_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "base/strings.h"
#include "data/samples/data_format.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 11> kDataExtensions{".txt",    ".md",  ".json", ".jsonl",
                                                           ".ndjson", ".csv", ".tsv",  ".parquet",
                                                           ".arrow",  ".h5",  ".hdf5"};

std::vector<std::string> words_of(const Path& name) {
  std::vector<std::string> words(1);
  for (const char letter : lower_case(name.native())) {
    if ('a' <= letter && letter <= 'z') {
      words.back() += letter;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

bool is_prose(const Path& file) {
  const std::string extension = content_extension(file);
  return extension == ".txt" || extension == ".md";
}

// Such as README_zh.md or LICENSE-DATA.txt.
bool is_about_data(const Path& file) {
  constexpr std::array<std::string_view, 7> kTitles{
      "readme", "license", "licence", "changelog", "citation", "datasheet", "requirements"};
  const std::vector<std::string> words = words_of(file.filename());
  return !words.empty() && std::ranges::count(kTitles, words.front()) > 0 &&
         (is_prose(file) || words.size() == 1);
}

// What the hub, the datasets library and Spark keep beside the data.
bool is_bookkeeping(const Path& path) {
  const std::string name = lower_case(path.filename().string());
  return name.starts_with('.') || name.starts_with('_') || name == "state.json" ||
         name == "dataset_info.json" || name == "dataset_infos.json" ||
         name == "dataset_dict.json" || (name.starts_with("cache-") && name.ends_with(".arrow"));
}

// Beside files of rows, Markdown describes them.
void leave_descriptions(std::vector<Path>& files, std::vector<Path>& left) {
  if (std::ranges::all_of(files, is_prose)) return;
  const auto descriptions = std::ranges::partition(
      files, [](const Path& file) { return content_extension(file) != ".md"; });
  std::ranges::copy(descriptions, std::back_inserter(left));
  files.erase(descriptions.begin(), descriptions.end());
}

enum class DataSplit : std::uint8_t { kNone, kTrain, kValidation, kTest };

// A name that is just a split outranks one that holds the word, as in train/test_utils.txt, and
// otherwise the innermost name decides, as in train_test_split/test-00000-of-00002.parquet.
DataSplit split_of(const Path& relative) {
  static const std::map<std::string, DataSplit> kWords{
      {"train", DataSplit::kTrain},      {"training", DataSplit::kTrain},
      {"test", DataSplit::kTest},        {"validation", DataSplit::kValidation},
      {"val", DataSplit::kValidation},   {"eval", DataSplit::kTest},
      {"valid", DataSplit::kValidation}, {"dev", DataSplit::kValidation}};
  DataSplit whole = DataSplit::kNone;
  DataSplit within = DataSplit::kNone;
  for (const Path& name : relative) {
    const std::vector<std::string> words = words_of(name);
    const auto word =
        std::ranges::find_if(words, [](const std::string& each) { return kWords.contains(each); });
    if (word == words.end()) continue;
    (words_of(name.stem()).size() == 1 ? whole : within) = kWords.at(*word);
  }
  return whole != DataSplit::kNone ? whole : within;
}

// Moves the files of the other splits to `left`. Those that name no split stay.
void keep_one_split(const SampleRequest& request, std::vector<Path>& files,
                    std::vector<Path>& left) {
  std::map<DataSplit, std::vector<Path>> splits;
  for (const Path& file : files)
    splits[split_of(file.lexically_relative(request.data))].push_back(file);
  files = std::move(splits[DataSplit::kNone]);
  splits.erase(DataSplit::kNone);
  if (splits.empty()) return;
  const DataSplit chosen =
      request.purpose == Purpose::kCalibration ? splits.begin()->first : splits.rbegin()->first;
  for (const auto& [split, own] : splits)
    std::ranges::copy(own, std::back_inserter(split == chosen ? files : left));
}

void find_files(const Path& folder, std::vector<Path>& files, std::vector<Path>& left) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error) throw InputError(folder, error.message(), "check its permissions");
  for (const fs::directory_entry& entry : entries) {
    if (is_bookkeeping(entry) || is_about_data(entry)) continue;
    // A link to a folder could lead in a circle.
    if (entry.is_directory(error) && !entry.is_symlink(error)) {
      find_files(entry, files, left);
    } else {
      const bool is_data = std::ranges::count(kDataExtensions, content_extension(entry)) > 0;
      (is_data ? files : left).push_back(entry);
    }
  }
}

}  // namespace

std::vector<Path> list_data_files(const SampleRequest& request) {
  std::vector<Path> files;
  std::vector<Path> left;
  find_files(request.data, files, left);
  if (files.empty()) {
    throw InputError(request.data, "is a folder with no file of data in it",
                     "give one whose files end in " +
                         join({kDataExtensions.begin(), kDataExtensions.end()}, ", "));
  }
  leave_descriptions(files, left);
  keep_one_split(request, files, left);
  std::ranges::sort(files);
  if (request.log == nullptr) return files;
  const auto some = [&](const std::vector<Path>& all) {
    return fmt::format("{}, such as {}", counted(std::ssize(all), "file"),
                       std::ranges::min(all).lexically_relative(request.data).string());
  };
  request.log->info(fmt::format("reading {}, in {}{}", some(files), request.data.string(),
                                left.empty() ? "" : "; leaving out " + some(left)));
  return files;
}

}  // namespace shardpress
