#include "tensors/locate.h"

#include <array>
#include <cstdlib>
#include <vector>

#include "base/error.h"
#include "base/regex.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

Path hub_cache() {
  constexpr std::array<std::pair<const char*, const char*>, 5> kPlaces{
      {{"HF_HUB_CACHE", ""},
       {"HUGGINGFACE_HUB_CACHE", ""},
       {"HF_HOME", "hub"},
       {"XDG_CACHE_HOME", "huggingface/hub"},
       {"HOME", ".cache/huggingface/hub"}}};
  for (const auto& [variable, below] : kPlaces) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return Path(value) / below;
  }
  return ".cache/huggingface/hub";
}

bool looks_like_hub_name(const std::string& name) {
  const bool ascii = std::ranges::all_of(name, [](char letter) { return (letter & 0x80) == 0; });
  return ascii && Regex(R"(^\w[\w.-]*(/\w[\w.-]*)?$)", name).find(name);
}

// A download of another revision leaves no reference to main.
std::optional<Path> find_snapshot(const Path& repository) {
  std::error_code error;
  if (fs::exists(repository / "refs/main", error)) {
    const std::string revision = read_file(repository / "refs/main");
    const Path snapshot =
        repository / "snapshots" / revision.substr(0, revision.find_first_of("\r\n"));
    return fs::is_directory(snapshot, error) ? std::optional(snapshot) : std::nullopt;
  }
  const std::vector<Path> snapshots(fs::directory_iterator(repository / "snapshots", error), {});
  if (snapshots.size() > 1) {
    throw InputError(repository, "holds several revisions, none of which is main",
                     "give one of the folders in its snapshots/");
  }
  return snapshots.empty() ? std::nullopt : std::optional(snapshots.front());
}

// The cache keeps a model in models--ORG--NAME/snapshots/COMMIT.
constexpr std::string_view kRepositoryPrefix = "models--";

Path repository_of(std::string name) {
  if (const auto slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return hub_cache() / name.insert(0, kRepositoryPrefix);
}

}  // namespace

ModelLocation locate_model(const std::string& model) {
  if (model.empty())
    throw InputError("a model's name", "is empty", "give a folder, a file or a hub name");
  std::error_code error;
  if (fs::is_directory(model, error)) {
    const bool is_repository = fs::is_directory(Path(model) / "blobs", error) &&
                               !fs::exists(Path(model) / "config.json", error);
    return {is_repository ? find_snapshot(model).value_or(model) : Path(model), std::nullopt};
  }
  if (fs::exists(model, error)) {
    const Path file(model);
    const Path folder = file.has_parent_path() ? file.parent_path() : ".";
    const bool is_config = file.filename() == "config.json" || file.filename() == "params.json";
    return {folder, is_config ? std::nullopt : std::optional(file)};
  }
  if (!looks_like_hub_name(model)) {
    throw InputError(model, error ? error.message() : "no such folder or file",
                     "check the path, and that every node can read it");
  }
  const Path repository = repository_of(model);
  if (const std::optional<Path> snapshot = find_snapshot(repository)) {
    if (fs::exists(repository / "refs/main", error)) return {*snapshot, std::nullopt};
    throw InputError(
        model, "is cached only in a revision that may not be main",
        "give its folder, " + snapshot->string() + ", or run `hf download " + model + "`");
  }
  throw InputError(
      model, "no such folder or file, nor a model of that name in " + hub_cache().string(),
      "check the path, or run `hf download " + model + "` on a machine with a network");
}

std::string hub_name_of(const Path& folder) {
  std::string name = fs::weakly_canonical(folder).parent_path().parent_path().filename();
  if (!name.starts_with(kRepositoryPrefix)) return "";
  name.erase(0, kRepositoryPrefix.size());
  const std::size_t seam = name.find("--");
  return seam == name.npos ? name : name.replace(seam, 2, "/");
}

}  // namespace shardpress
