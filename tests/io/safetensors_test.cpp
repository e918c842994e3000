#include "io/safetensors.h"

#include "base/strings.h"
#include "support/helpers.h"
#include "support/random.h"

namespace shardpress {
namespace {

using testing::HasSubstr;

std::string file_of(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header +
         std::string(data_bytes, 'x');
}

std::vector<StoredTensor> read(const std::string& content) {
  const TemporaryFolder folder;
  return SafetensorsHeader(InputFile(folder.add("model.safetensors", content))).parse();
}

std::string entry(const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "BF16") {
  return R"({"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

TEST(Safetensors, ReadsScalarsEmptyTensorsAndUnalignedDataInAnyOrder) {
  const std::string header = R"({"a":)" + entry("[2,3]", "[1,13]") + R"(,"b":)" +
                             entry("[0,7]", "[1,1]") + R"(,"c":)" + entry("[]", "[0,1]", "U8") +
                             "}";
  const std::vector<StoredTensor> tensors = read(file_of(header, 13));
  ASSERT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors[0].name, "c");
  EXPECT_EQ(tensors[1].name, "b");
  EXPECT_EQ(tensors[2].offset, 8 + header.size() + 1);
  EXPECT_EQ(tensors[2].shape, (std::vector<Index>{2, 3}));
}

TEST(Safetensors, NamesEachKindOfDamage) {
  const auto one = [](const std::string& tensor, std::size_t bytes) {
    return file_of(R"({"w":)" + tensor + "}", bytes);
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "only 0 bytes"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "placeholder"},
      {"<html>Not found</html>", "not a safetensors file"},
      {one(entry("[2]", "[0,4]"), 4).substr(0, 20), "truncated"},
      {one(entry("[2]", "[0,4]"), 3), "truncated"},
      {one(entry("[2]", "[0,4]"), 5), "past its last tensor"},
      {one(entry("[2]", "[2,6]"), 6), "gap"},
      {one(entry("[3]", "[0,4]"), 4), "does not match"},
      {one(entry("[-2]", "[0,4]"), 4), "'w.shape'"},
      {one(entry("[4294967296,4294967296]", "[0,0]"), 0), "limit of 1000000000000 elements"},
      {one(entry("[0,1000000000001]", "[0,0]"), 0), "limit of 1000000000000 elements"},
      {one(entry("[" + repeated("1,", 64) + "1]", "[0,2]"), 2), "limit of 64 dimensions"},
      {file_of("{\"" + repeated("w", 1025) + "\":{}}", 0), "limit of 1024 bytes"},
      {one(repeated("[", 128), 0), "its header exceeds the limit of 128 levels"},
      {std::string("\x01\xE1\xF5\x05\0\0\0\0{", 9), "limit of 100000000 bytes"},
      {one(entry("[2]", "[0,4]", "F17"), 4), "F17"},
      {one("7", 0), "an object"},
      {file_of("{oops", 0), "not valid JSON"}};
  for (const auto& damage : cases) {
    EXPECT_THAT(refusal_of([&] { return read(damage.first); }), HasSubstr(damage.second));
  }
}

TEST(Safetensors, AnyFileIsReadAsWrittenAndRefusedIfCutShort) {
  for_seeds(100, [](Random& random) {
    std::vector<TensorSpec> written;
    std::vector<std::string> data;
    for (Index left = 1 + random.below(5); left > 0; --left) {
      const bool is_wide = random.below(2) == 0;
      TensorSpec tensor{std::to_string(left) + random.text(3, {".", "\"", "\\", "é", "\n", ":"}),
                        is_wide ? kI64 : kU8};
      Index bytes = is_wide ? 8 : 1;
      for (Index rank = random.below(4); rank > 0; --rank) {
        bytes *= tensor.shape.emplace_back(random.below(4));
      }
      written.push_back(tensor);
      data.emplace_back(bytes, static_cast<char>('a' + left));
    }
    const std::string file = make_safetensors_header(written) + join(data, "");

    const std::vector<StoredTensor> found = read(file);
    ASSERT_EQ(found.size(), written.size());
    for (std::size_t i = 0; i < written.size(); ++i) {
      const auto tensor = std::ranges::find(found, written[i].name, &StoredTensor::name);
      ASSERT_NE(tensor, found.end());
      EXPECT_EQ(tensor->shape, written[i].shape);
      EXPECT_EQ(file.substr(tensor->offset, tensor->bytes()), data[i]);
    }
    EXPECT_THAT(refusal_of([&] { return read(file.substr(0, random.below(std::ssize(file)))); }),
                testing::AnyOf(HasSubstr("is truncated"), HasSubstr("too few for a header")));
  });
}

TEST(Safetensors, HeaderIsPaddedToEightBytes) {
  const std::string json =
      R"({"__metadata__":{"format":"pt"},"w":{"data_offsets":[0,24],"dtype":"F32","shape":[2,3]}})";
  ASSERT_EQ(json.size(), 88);
  EXPECT_EQ(make_safetensors_header({{"w", kF32, {2, 3}}}), file_of(json, 0));
  EXPECT_THAT(make_safetensors_header({{"wx", kF32, {2, 3}}}), testing::EndsWith("}}       "));
}

}  // namespace
}  // namespace shardpress
