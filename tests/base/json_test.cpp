#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/json_scan.h"
#include "support/helpers.h"
#include "support/random.h"

namespace shardpress {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Json parse(const std::string& text, limits::JsonSize most = limits::kJson) {
  return parse_json(text, "a.json", "repair it", most);
}

std::string refusal(const std::string& text, limits::JsonSize most = limits::kJson) {
  return refusal_of([&] { return parse(text, most); });
}

std::string random_gap(Random& random) {
  return random.text(2, {" ", "\n", "/**/", "/*/ [\" ,*/", "// {\": \n", "//]\r"});
}

std::string random_string(Random& random, const std::string& start = "") {
  return '"' + start + random.text(4, {"\\\\", "\\\"", "[", "}", ",", ":", "//", "/*", "é"}) + '"';
}

std::string random_json(Random& random, Index depth) {
  const Index kind = random.below(depth == 0 ? 2 : 5);
  if (kind == 0) return random.pick({"0", "-1.5e3", "true", "null"});
  if (kind == 1) return random_string(random);
  const bool is_object = kind == 2;
  std::string text = is_object ? "{" : "[";
  for (Index i = 0, size = random.below(4); i < size; ++i) {
    if (i > 0) text += ",";
    text += random_gap(random);
    if (is_object) text += random_string(random, std::to_string(i)) + ":";
    text += random_json(random, depth - 1);
  }
  return text + random_gap(random) + (is_object ? "}" : "]");
}

Index count_values(const Json& tree) {
  Index values = 1;
  if (!tree.is_structured()) return values;
  for (const Json& child : tree) values += count_values(child);
  return values;
}

Index depth_of(const Json& tree) {
  if (!tree.is_structured()) return 0;
  Index deepest = 0;
  for (const Json& child : tree) deepest = std::max(deepest, depth_of(child));
  return deepest + 1;
}

Index check_limits(const std::string& text, Index values = limits::kJson.values) {
  return check_json_limits(text, {limits::kJson.bytes, values}, "a.json", "it", "repair it");
}

TEST(JsonLimits, CountWhatTheLibraryBuilds) {
  for_seeds(500, [](Random& random) {
    const std::string text = random_json(random, 5);
    const Json tree = Json::parse(text, nullptr, true, true);
    const auto nested = [&](Index levels) { return repeated("[", levels) + text; };
    EXPECT_EQ(check_limits(text, count_values(tree)), tree.is_object() ? std::ssize(tree) : 0);
    EXPECT_THAT(refusal_of([&] { return check_limits(nested(1), count_values(tree)); }),
                HasSubstr("values"));
    EXPECT_NO_THROW(check_limits(nested(128 - depth_of(tree)))) << text;
    EXPECT_THAT(refusal_of([&] { return check_limits(nested(129 - depth_of(tree))); }),
                HasSubstr("128 levels"));
  });
}

TEST(Json, TextThatIsCutShortIsRefused) {
  for_seeds(200, [](Random& random) {
    const std::string text = "[" + random_json(random, 3) + "]";
    EXPECT_THAT(refusal(text.substr(0, random.below(std::ssize(text)))),
                HasSubstr("not valid JSON"));
  });
}

TEST(Json, MayNest128Deep) {
  EXPECT_TRUE(parse(repeated("[", 128) + repeated("]", 128)).is_array());
  EXPECT_THAT(refusal(repeated("[", 129) + repeated("]", 129)),
              AllOf(HasSubstr("a.json: the JSON exceeds the limit of 128 levels of nesting"),
                    HasSubstr("remedy: repair it")));
}

TEST(Json, MayReachItsLimitsOfValuesAndBytes) {
  EXPECT_EQ(parse("[1,[],3]", {.bytes = 8, .values = 4}).size(), 3);
  EXPECT_THAT(refusal("[1,[2],3]", {.bytes = 9, .values = 4}), HasSubstr("limit of 4 values"));
  EXPECT_THAT(refusal("[1,[],3] ", {.bytes = 8, .values = 4}), HasSubstr("limit of 8 bytes"));
}

TEST(Json, LineBreaksAreLimitedOnlyInARow) {
  const std::string breaks(600'000, '\n');
  EXPECT_NO_THROW(check_limits("[" + breaks + "1," + breaks + "2]"));
  EXPECT_THAT(refusal("[" + breaks + "/*" + breaks), HasSubstr("limit of 1000000 line breaks"));
}

TEST(Json, AHugeFileIsRefusedUnread) {
  const TemporaryFolder folder;
  const Path file = folder.add("a.json", "{}");
  std::filesystem::resize_file(file, 150'000'001);
  EXPECT_THAT(refusal_of([&] { return read_json_object(file, ""); }),
              HasSubstr("a.json: the file exceeds the limit of 150000000 bytes"));
}

}  // namespace
}  // namespace shardpress
