#include "tensors/side_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "base/dtype.h"
#include "base/private_names.h"
#include "base/strings.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

using Names = std::set<std::string>;

constexpr Index kCopiedBytes = Index{4} << 20;
constexpr Index kLargestSettings = Index{16} << 20;

// Beside the new weights, a loader would take these for them, or for their description.
constexpr std::array kContradicting{kConfigName,
                                    "*.index.json",
                                    "model.safetensors",
                                    "model-*-of-*.safetensors",
                                    "rank[0-9]*.safetensors",
                                    "consolidated*",
                                    "pytorch_model*.bin",
                                    "model_state*.pdparams",
                                    "params.json",
                                    "hf_quant_config.json",
                                    "quant_config.json",
                                    "quantize_config.json",
                                    "quantization_config.json",
                                    "hf_origin.json",
                                    "model.gguf",
                                    "model-*-of-*.gguf"};

bool contradicts_output(const Path& name) {
  const auto is_it = [&](const char* pattern) { return matches_pattern(pattern, name); };
  return *name.begin() == kRunFolder ||
         (!name.has_parent_path() && std::ranges::any_of(kContradicting, is_it));
}

std::vector<Path> names_in(const Path& folder) {
  std::vector<Path> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  return names;
}

// Adds the files below `at` that the rest of a pattern matches. A folder that it matches is taken
// whole, but for what is hidden and for linked folders.
void expand(const Path& root, const Path& at, std::span<const Path> rest, Names& found) {
  std::error_code error;
  if (!fs::is_directory(root / at, error)) {
    if (rest.empty()) found.insert(at);
    return;
  }
  for (const Path& name : names_in(root / at)) {
    if (!rest.empty()) {
      if (matches_pattern(rest.front(), name)) expand(root, at / name, rest.subspan(1), found);
    } else if (!name.native().starts_with('.') &&
               !(fs::is_symlink(root / at / name) && fs::is_directory(root / at / name, error))) {
      expand(root, at / name, rest, found);
    }
  }
}

Names matching_files(const Path& root, const std::string& pattern, const std::string& where) {
  if (!stays_in_folder(pattern) || pattern.starts_with('~')) {
    throw InputError(where, "'" + pattern + "' is not inside the model's folder",
                     "give what to copy relative to that folder");
  }
  std::vector<Path> parts;
  for (const Path& part : Path(pattern)) {
    if (!part.empty() && part != ".") parts.push_back(part);
  }
  Names found;
  expand(root, {}, parts, found);
  return found;
}

// A folder of which nothing is carried has one entry.
void list_left_behind(const Path& root, const std::string& prefix, const Names& taken,
                      std::vector<std::string>& left) {
  for (const Path& own : names_in(root / prefix)) {
    const std::string name = prefix + own.native();
    std::error_code error;
    if (!fs::is_directory(root / name, error)) {
      // TensorBoard's files go on with the name of a host.
      constexpr std::string_view kEvents = "events.out.tfevents.";
      if (own.native().starts_with(kEvents)) {
        left.push_back(prefix + std::string(kEvents) + "*");
      } else if (!taken.contains(name)) {
        left.push_back(name);
      }
    } else if (const auto inside = taken.lower_bound(name + "/");
               inside != taken.end() && inside->starts_with(name + "/")) {
      list_left_behind(root, name + "/", taken, left);
    } else {
      left.push_back(name + "/");
    }
  }
}

SideFiles sort_files(const Checkpoint& source, const SideFileChoice& choice) {
  const Path& folder = source.folder();
  Names taken{kConfigName, kIndexName};
  for (const Path& file : source.files()) taken.insert(file.lexically_proximate(folder));
  const auto is_barred = [&](const std::string& name) {
    const auto is_it = [&](const Path& input) {
      std::error_code error;
      return fs::equivalent(input, folder / name, error);
    };
    return taken.contains(name) || contradicts_output(name) ||
           (std::ranges::any_of(choice.inputs, is_it) &&
            std::ranges::count(choice.patterns, name) == 0);
  };
  Names carried = find_needed_files(source);
  std::erase_if(carried, is_barred);
  for (const std::string& pattern : choice.patterns) {
    Names more = matching_files(folder, pattern, choice.where);
    const bool matches_any = !more.empty();
    std::erase_if(more, is_barred);
    if (more.empty()) {
      throw InputError(choice.where,
                       "'" + pattern + "' is to be copied, but matches " +
                           (matches_any ? "only the job's inputs, or files that would contradict "
                                          "the new weights"
                                        : "no file in " + folder.string()),
                       "correct the pattern, or remove it");
    }
    carried.merge(more);
  }

  SideFiles files;
  for (const std::string& name : carried) {
    const InputFile input(folder / name);
    refuse_placeholder(input.first_bytes(), input.path());
    files.carried_bytes += input.size();
    files.carried.push_back(name);
  }
  taken.merge(carried);
  list_left_behind(folder, "", taken, files.left_behind);
  std::ranges::sort(files.left_behind);
  files.left_behind.erase(std::ranges::unique(files.left_behind).begin(), files.left_behind.end());
  return files;
}

// The text of a file of settings without its origin paths; nothing for any other file.
std::optional<std::string> cleaned_settings(const InputFile& file) {
  if (!file.path().native().ends_with("config.json") || file.size() > kLargestSettings)
    return std::nullopt;
  return without_origin_paths(read_file(file.path()));
}

}  // namespace

SideFiles find_side_files(const Checkpoint& source, const SideFileChoice& choice) {
  try {
    // A GGUF file stands for its model's folder.
    if (fs::is_regular_file(source.folder())) return {};
    return sort_files(source, choice);
  } catch (const fs::filesystem_error& error) {
    throw InputError(source.folder(),
                     "cannot list it, or a folder inside it: " + error.code().message(),
                     "make it readable, or move that folder out of the model's");
  }
}

std::string list_names(const std::vector<std::string>& names) {
  constexpr Index kMostShown = 40;
  if (std::ssize(names) <= kMostShown) return join(names, ", ");
  return join({names.begin(), names.begin() + kMostShown}, ", ") + " and " +
         std::to_string(std::ssize(names) - kMostShown) + " more";
}

void log_side_files(const SideFiles& files, Log& log) {
  if (!files.carried.empty()) {
    log.info("the output will also hold " + counted(std::ssize(files.carried), "other file") +
             " (" + format_bytes(files.carried_bytes) + "): " + list_names(files.carried));
  }
  if (!files.left_behind.empty())
    log.info("not copying what no loader or licence needs: " + list_names(files.left_behind));
}

FileRecord copy_side_file(const Path& from, const Path& to) {
  const InputFile input(from);
  fs::create_directories(to.parent_path());
  // The copy is created beforehand, so that it is never open to more readers than its source.
  const auto others = static_cast<mode_t>(fs::status(from).permissions()) & 066;
  fs::remove(incomplete_path(to));
  const int made =
      ::open(incomplete_path(to).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600 | others);
  if (made < 0 || ::close(made) != 0) fail_to_write(to, "create");
  if (const std::optional<std::string> text = cleaned_settings(input)) return write_file(to, *text);
  OutputFile output(to);
  for_each_piece({0, input.size()}, kCopiedBytes, [&](Range bytes) {
    Bytes chunk(bytes.size());
    input.read(bytes.begin, chunk);
    output.append(chunk);
  });
  return output.commit();
}

bool is_copy_of(const Path& from, const FileRecord& copy) {
  if (matches(from, copy)) return true;
  const std::optional<std::string> text = cleaned_settings(InputFile(from));
  return text && copy == FileRecord{std::ssize(*text), checksum_of_text(*text)};
}

}  // namespace shardpress
