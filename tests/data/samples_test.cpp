#include "data/samples/samples.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "data/tokenizer_fixture.h"
#include "io/hdf5.h"
#include "support/helpers.h"

namespace shardpress {
namespace {

using namespace std::string_literals;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::SizeIs;
using Rows = std::vector<Sample>;

std::string id_lines(const Rows& rows) {
  std::string lines;
  for (const Sample& row : rows) {
    lines += fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(row, ", "));
  }
  return lines;
}

class ReadSamples : public testing::Test {
 protected:
  void add_tokenizer(const std::string& settings = "") const {
    folder_.add("tokenizer.json", letters_tokenizer(settings));
  }
  Samples read(const std::string& content, const std::string& name = "data.jsonl") {
    request_.data = folder_.add(name, content);
    return read_samples(request_);
  }
  std::string refusal(const std::string& content, const std::string& name = "data.jsonl") {
    return refusal_of([&] { return read(content, name); });
  }

  TemporaryFolder folder_;
  SampleRequest request_{.model = folder_.path(), .length = 4, .vocabulary = 100};
};

TEST_F(ReadSamples, CalibrationCutsLongRowsAndDropsEmptyOnes) {
  request_.length = 512;
  request_.count = 4;
  const Samples samples =
      read(id_lines({Sample(1, 1), Sample(5000, 2), {}, Sample(7, 3), Sample(300, 4)}));
  EXPECT_EQ(samples.rows, (Rows{Sample(1, 1), Sample(512, 2), Sample(7, 3), Sample(300, 4)}));
  EXPECT_EQ(samples.available, 4);
  EXPECT_EQ(samples.cut, 1);
  EXPECT_EQ(samples.dropped, 1);
}

TEST_F(ReadSamples, CalibrationKeepsTheLowestTicketsInFileOrder) {
  // The published outputs of SplitMix64 for this seed begin 6457827717110365317,
  // 3203168211198807973, 9817491932198370423, 4593380528125082431 and 16408922859458223821.
  request_.seed = 1234567;
  const std::string data = id_lines({{0}, {1}, {2, 2, 2, 2, 2}, {3}, {4}});
  request_.count = 2;
  EXPECT_EQ(read(data).rows, (Rows{{1}, {3}}));
  request_.count = 3;
  const Samples samples = read(data);
  EXPECT_EQ(samples.rows, (Rows{{0}, {1}, {3}}));
  EXPECT_EQ(samples.available, 5);
  EXPECT_EQ(samples.cut, 0);
}

TEST_F(ReadSamples, EvaluationSplitsRowsAndNeverJoinsThem) {
  request_.purpose = Purpose::kEvaluation;
  const std::string data = id_lines({{1, 2, 3, 4, 5}, {6}, {}, {7, 8}, {1, 2, 3, 4, 5, 6}});
  const Samples samples = read(data);
  EXPECT_EQ(samples.rows, (Rows{{1, 2, 3, 4}, {7, 8}, {1, 2, 3, 4}, {5, 6}}));
  EXPECT_EQ(samples.dropped, 3);
  EXPECT_EQ(samples.cut, 0);
  request_.count = 3;
  EXPECT_EQ(read(data).rows, (Rows{{1, 2, 3, 4}, {7, 8}, {1, 2, 3, 4}}));
}

TEST_F(ReadSamples, TokenIdsWinOverTextAndLoseTheirPadding) {
  add_tokenizer(kStartToken);
  EXPECT_EQ(read(R"({"text": "a", "input_ids": [0, 0, 7, 8], "attention_mask": [0, 0, 1, 1]}
                    {"text": "a", "input_ids": null})")
                .rows,
            (Rows{{7, 8}, {0, 1}}));
}

TEST_F(ReadSamples, EachRowOfTextGetsOneStartToken) {
  add_tokenizer(kStartToken);
  const Samples samples = read(R"({"text": "abc"}
                                  {"text": ""}
                                  {"text": "<s>c"})");
  EXPECT_EQ(samples.rows, (Rows{{0, 1, 5}, {0, 3}}));
  EXPECT_EQ(samples.dropped, 1);
}

TEST_F(ReadSamples, PlainTextIsOneStreamWithOneStartToken) {
  add_tokenizer(kStartToken);
  const std::string text = "abc\n\ncccc";
  EXPECT_EQ(read(text, "data.txt").rows, (Rows{{0, 1, 5, 8}, {8, 3, 3, 3}, {3}}));
  request_.purpose = Purpose::kEvaluation;
  EXPECT_EQ(read(text, "data.txt").rows, (Rows{{0, 1, 5, 8}, {8, 3, 3, 3}}));
}

TEST_F(ReadSamples, SaysIfNoChosenWindowHasTheStartToken) {
  add_tokenizer(kStartToken);
  const std::string text = repeated("c", 4000);
  EXPECT_FALSE(read(text, "data.txt").lack_start_token);
  request_.count = 1;
  const Samples samples = read(text, "data.txt");
  ASSERT_EQ(samples.rows, (Rows{{3, 3, 3, 3}}));
  EXPECT_TRUE(samples.lack_start_token);
}

TEST_F(ReadSamples, WindowsContinueAcrossThePassagesOfAHugeText) {
  add_tokenizer(kStartToken);
  request_.length = 10;
  // This tokenizer leaves out the x, so each line is the ids 3 and 8.
  const Samples samples = read(repeated("c" + std::string(998, 'x') + "\n", 17'000), "data.txt");
  ASSERT_EQ(samples.rows.size(), 3401);
  EXPECT_EQ(samples.rows.front(), (Sample{0, 3, 8, 3, 8, 3, 8, 3, 8, 3}));
  EXPECT_THAT(Rows(samples.rows.begin() + 1, samples.rows.end() - 1),
              Each(Sample{8, 3, 8, 3, 8, 3, 8, 3, 8, 3}));
  EXPECT_EQ(samples.rows.back(), (Sample{8}));
}

TEST_F(ReadSamples, CalibrationDrawsFromAllOfAHugeText) {
  add_tokenizer();
  request_.count = 40;
  request_.length = 100;
  // Passages of 1,600 bytes end with the second line of 1,000.
  const Samples samples = read(
      repeated(std::string(999, 'b') + "\n", 8'500) + repeated(std::string(999, 'c') + "\n", 8'500),
      "data.txt");
  ASSERT_THAT(samples.rows, AllOf(SizeIs(40), Each(SizeIs(100))));
  EXPECT_EQ(samples.rows.front(), Sample(100, 2));
  EXPECT_EQ(samples.rows.back(), Sample(100, 3));
  EXPECT_EQ(samples.available, 8'500);
  EXPECT_EQ(samples.cut, 0);
}

TEST_F(ReadSamples, ReadsFilesAsOtherSystemsSaveThem) {
  add_tokenizer();
  const Rows rows{{1}, {2}};
  const std::string first = R"({"text": "a"})";
  const std::string second = R"({"input_ids": [2]})";
  EXPECT_EQ(read("\xEF\xBB\xBF" + first + "\r\n \r\n\r\n" + second).rows, rows);
  EXPECT_EQ(read("\n" + first + "\r" + second + "\n\n", "data.txt").rows, rows);
  EXPECT_EQ(read("\xEF\xBB\xBF"s + "a\r\nb\r", "data.txt").rows, (Rows{{1, 8, 2, 8}}));
}

TEST_F(ReadSamples, ProseMayBeginWithABracket) {
  add_tokenizer();
  for (const std::string start : {"[1] ", "[\"x\" is x] ", "{{x}} ", "PAR1 "}) {
    EXPECT_EQ(read(start + "c", "data.txt").rows, (Rows{{3}})) << start;
  }
}

TEST_F(ReadSamples, AnArrayHoldsObjectsTextsOrListsOfIds) {
  add_tokenizer();
  EXPECT_EQ(read(R"([{"text": "c", "note": "],\""}, "c", [7, 8]])", "data.json").rows,
            (Rows{{3}, {3}, {7, 8}}));
}

TEST_F(ReadSamples, NamesABadLineEvenIfItIsNotChosen) {
  request_.count = 1;
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"input_ids": [1, 2)", "is not valid JSON"},
      {R"({"input_ids": [1]} {"input_ids": [1]})", "is not valid JSON"},
      {"[1, 2]", "holds an array, not an object"},
      {R"({"input_ids": [1, 100]})", "has the token id 100 at input_ids[1], outside"},
      {R"({"input_ids": [-100]})", "has the token id -100 at"},
      {R"({"input_ids": [4294967297]})", "has the token id 4294967297 at"},
      {R"({"input_ids": [1.5]})", "has 1.5 at input_ids[0], not a whole number"},
      {R"({"input_ids": [1e999]})", "holds a number that is too large"},
      {R"({"input_ids": [[1]]})", "has an array at input_ids[0]"},
      {R"({"input_ids": "1 2"})", R"(has `input_ids` that are "1 2")"},
      {R"({"input_ids": [1], "attention_mask": []})", "has an `attention_mask`"},
      {R"({"text": "a", "other": )" + repeated("[", 128), "exceeds the limit of 128 levels"},
      {R"({"text": 5})", "has a `text` that is 5"},
      {R"({"content": "a"})",
       R"(has neither `text` nor `input_ids`, and is no chat; its keys are "content")"},
      {"{\"text\": \"caf\xE9\"}", "is not valid UTF-8 (byte 0xE9)"},
  };
  for (const Purpose purpose : {Purpose::kCalibration, Purpose::kEvaluation}) {
    request_.purpose = purpose;
    for (const auto& [line, cause] : cases) {
      EXPECT_THAT(refusal(id_lines({{1, 2}, {3, 4}}) + "\n" + line + "\n"),
                  HasSubstr("data.jsonl: line 4 " + cause));
    }
  }
}

TEST_F(ReadSamples, NeverMisreadsAnotherFormatAsText) {
  add_tokenizer();
  request_.helper.clear();
  const std::vector<std::pair<std::string, std::string>> cases{
      {"\x89HDF\r\n\x1A\n", "its HDF5 header is damaged"},
      {"PAR1\x15\x04", "needs shardpress-ids to be read"},
      {R"({"messages": [{}]})", "needs shardpress-ids for its chats"},
      {"\x28\xB5\x2F\xFD", "a Zstandard file"},
      {"\x1F\x8B\x08", "a gzip file"},
      {"\xFF\xFE"s + "a\0\n\0b"s, "line 2 is not valid UTF-16"},
      {"a\0b\0"s, "line 1 has a NUL byte"},
      {"a\nb\n\xED\xA0\x80", "line 3 is not valid UTF-8"},
      {"[{\"text\": \"a\"},\n{\"text\": 1}]", "element 2 on line 2 has a `text` that is 1"},
      {"[[1, 2, 3],\n[4]", "line 2 is the last, and the JSON array has not ended"},
      {"[[1, 2, 3]]\n[[4]]", "line 2 goes on after the end"},
      {R"({"text": "a", "text": "b"})", "line 1 has a key twice"},
      {"{\n  \"text\": \"a\"\n}", "line 1 starts an object that goes on over several lines"},
      {"{'text': 'a'}", "line 1 is not valid JSON"},
      {"My data\n" + id_lines({{1}}), "line 1 is not valid JSON"},
      {"version https://git-lfs.github.com/spec/v1\n", "placeholder"},
      {"", "is empty"},
  };
  for (const auto& [content, cause] : cases) {
    EXPECT_THAT(refusal(content, "data.txt"), HasSubstr(cause));
  }
  EXPECT_THAT(refusal("id,text\n1,a\n", "data.csv"), HasSubstr("needs shardpress-ids to be read"));
  EXPECT_THAT(refusal("a", "data.h5"), HasSubstr("is named as an HDF5 file"));
}

TEST_F(ReadSamples, Hdf5HoldsPaddedRowsOrOneStream) {
  using Bytes = std::vector<std::uint8_t>;
  const auto read_shaped = [&](const std::vector<Index>& shape) {
    request_.data = folder_.path() / "data";
    Hdf5Writer writer(request_.data);
    writer.write<std::uint8_t>("input_ids", shape, Bytes{255, 255, 1, 2, 255, 3, 4, 5, 6, 7});
    writer.write<std::uint8_t>("attention_mask", shape, Bytes{0, 0, 1, 1, 0, 1, 1, 1, 1, 1});
    static_cast<void>(writer.commit());
    return read_samples(request_);
  };
  const Samples table = read_shaped({2, 5});
  EXPECT_EQ(table.rows, (Rows{{1, 2}, {3, 4, 5, 6}}));
  EXPECT_EQ(table.cut, 1);
  const Samples stream = read_shaped({10});
  EXPECT_EQ(stream.rows, (Rows{{1, 2, 3, 4}, {5, 6, 7}}));
  EXPECT_EQ(stream.cut, 0);
}

TEST_F(ReadSamples, RefusesDataWithoutAUsableSample) {
  request_.purpose = Purpose::kEvaluation;
  EXPECT_THAT(refusal(id_lines({{1}, {}})),
              HasSubstr("2 samples, but none with at least 2 tokens"));
}

TEST_F(ReadSamples, TextNeedsTheModelsOwnTokenizer) {
  EXPECT_THAT(refusal("a", "data.txt"), HasSubstr("tokenizer.json: is missing"));
  add_tokenizer();
  request_.vocabulary = 3;
  EXPECT_THAT(refusal("{\"text\": \"a\"}\n{\"text\": \"c\"}"),
              HasSubstr("line 2 gives the token id 3, outside"));
}

}  // namespace
}  // namespace shardpress
